"""BERT, and the families that differ from it by names and a few details: DistilBERT, RoBERTa, XLM-R and CamemBERT."""

from functools import partial
from typing import NamedTuple

from headwise import LayerNorm, Module, MultiHeadAttention
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Config, DensePool, Family, Plan, PostNormBlock, Table, TextStem, within


class _Names(NamedTuple):
    """A family's names for its tensors and its sizes. `pooling` is the activation before a sequence classifier."""

    prefix: str
    blocks: str
    block: Table
    pooling: str
    classifier: Table
    lm_head: Table
    sizes: tuple[str, str, str, str, str]


def _lm_head(dense: str, norm: str, head: str, *biases: str) -> Table:
    """A masked language model's bias is often stored twice."""
    return {"pool.dense": dense, "pool.norm": norm, "head": head, "head.bias": [f"{head}.bias", *biases]}


_BERT = _Names(
    "bert",
    "encoder.layer",
    {
        "attention.q_proj": "attention.self.query",
        "attention.k_proj": "attention.self.key",
        "attention.v_proj": "attention.self.value",
        "attention.out_proj": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    "tanh",
    {"pool.dense": "bert.pooler.dense", "head": "classifier"},
    _lm_head(*(f"cls.predictions.{name}" for name in ("transform.dense", "transform.LayerNorm", "decoder", "bias"))),
    ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers", "hidden_act"),
)
_ROBERTA = _BERT._replace(
    prefix="roberta",
    classifier={"pool.dense": "classifier.dense", "head": "classifier.out_proj"},
    lm_head=_lm_head(*(f"lm_head.{name}" for name in ("dense", "layer_norm", "decoder", "bias"))),
)
_DISTILBERT = _Names(
    "distilbert",
    "transformer.layer",
    {
        "attention.q_proj": "attention.q_lin",
        "attention.k_proj": "attention.k_lin",
        "attention.v_proj": "attention.v_lin",
        "attention.out_proj": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    "relu",
    {"pool.dense": "pre_classifier", "head": "classifier"},
    _lm_head("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    ("dim", "n_heads", "hidden_dim", "n_layers", "activation"),
)
_UNUSED = r"(.*\.)?(embeddings\.(position|token_type)_ids|pooler\.dense\..*)|cls\.seq_relationship\..*"
_UNUSED += r"|(cls\.predictions|lm_head)\.bias"


def _end(config: Config, names: _Names, width: int, activation: str, norm: Module) -> tuple[Module, Table]:
    """What comes between the blocks and the head, and the tensors of both."""
    task = kit.encoder_task(config)
    if task == "text classifier":
        return DensePool(width, names.pooling), names.classifier
    if task == "masked language model":
        return kit.word_transform(width, "gelu" if names is _ROBERTA else activation, norm), names.lm_head
    return kit.Chain(), {"head": "qa_outputs" if task == "question answerer" else "classifier"}


def _build(names: _Names, config: Config) -> Plan:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    # DistilBERT's sinusoids are stored like learned positions. The rest are left over from TensorFlow.
    config.ignore("sinusoidal_pos_embds", "tie_weights_", "directionality")
    config.ignore(*(key for key in config.values if key.startswith("pooler_")))
    eps, types, depth = 1e-12, 0, 6
    if names is not _DISTILBERT:
        eps, types, depth = config.number("layer_norm_eps", 1e-12), config.size("type_vocab_size", 2), 12
    width, heads, hidden = map(config.size, names.sizes, (768, 12, 3072))
    norm, activation = partial(LayerNorm, width, eps, **BLANK), config.activation(names.sizes[4], "gelu")
    layers = [
        PostNormBlock(
            norm(),
            MultiHeadAttention(width, heads, use_rope=False, **BLANK),
            norm(),
            MLP(width, hidden, activation, gated=False, bias=True),
        )
        for _ in range(config.layer_count(names.sizes[3], depth))
    ]
    config.aliases(hidden_size=width, num_attention_heads=heads, num_hidden_layers=len(layers))  # DistilBERT's
    pad = config.size("pad_token_id", 1, least=0) if names is _ROBERTA else None
    stem = TextStem(width, config.size("max_position_embeddings", 512), types, norm(), pad_id=pad)
    (pool, ends), prefix = _end(config, names, width, activation, norm()), names.prefix
    vocabulary = config.size("vocab_size", 50265 if config.get("model_type") == "roberta" else 30522)
    tensors = {
        "embedding": f"{prefix}.embeddings.word_embeddings.weight",
        "stem.position_embedding": f"{prefix}.embeddings.position_embeddings.weight",
        "stem.type_embedding": f"{prefix}.embeddings.token_type_embeddings.weight",
        "stem.norm": f"{prefix}.embeddings.LayerNorm",
        **within("layers.*", f"{prefix}.{names.blocks}.*", names.block),
        **ends,
    }
    return Plan(
        kit.text_encoder(config, stem, layers, pool, width, vocabulary),
        kit.encoder_task(config),
        tensors,
        prefixes=[f"{prefix}."],
        unused=_UNUSED,
        context_length=stem.context_length,
        token_types=types,
    )


FAMILIES = [
    Family(model_type=model_type, architectures=(*kit.encoder_architectures(name), *more), build=partial(_build, names))
    for model_type, name, names, *more in (
        ("bert", "Bert", _BERT, "BertForPreTraining"),
        ("distilbert", "DistilBert", _DISTILBERT),
        ("roberta", "Roberta", _ROBERTA),
        ("xlm-roberta", "XLMRoberta", _ROBERTA),
        ("camembert", "Camembert", _ROBERTA),
    )
]
