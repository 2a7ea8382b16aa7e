"""BERT and DistilBERT, as sequence classifiers."""

from typing import Any

import numpy as np

from headwise import Backend, LayerNorm, Linear, MultiHeadAttention, Parameter
from headwise._modules.padding import Padding, token_positions
from headwise._ops.elementwise import ActivationOp, AddOp
from headwise._tape import Tape, Value
from headwise_models._blocks import BLANK, MLP, Block, Part
from headwise_models._checkpoint import Checkpoint, Family
from headwise_models._decoder import lookup
from headwise_models._encoder import fill_encoder, first_token
from headwise_models._labels import read_labels
from headwise_models._text_classifier import TextClassifier, TextEncoder

_BERT = {
    "attention.q_proj": "attention.self.query",
    "attention.k_proj": "attention.self.key",
    "attention.v_proj": "attention.self.value",
    "attention.out_proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_DISTILBERT = {
    "attention.q_proj": "attention.q_lin",
    "attention.k_proj": "attention.k_lin",
    "attention.v_proj": "attention.v_lin",
    "attention.out_proj": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp.up_proj": "ffn.lin1",
    "mlp.down_proj": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}
_UNUSED = r".*\.embeddings\.(position|token_type)_ids"


class _Stem(Part):
    """Adds positions and the embeddings of the token types, if there are types, and normalises."""

    def __init__(self, width: int, positions: int, types: int, eps: float) -> None:
        super().__init__()
        self.position_embedding = Parameter(np.zeros((positions, width), np.float32))
        self.type_embedding = Parameter(np.zeros((types, width), np.float32)) if types else None
        self.norm = LayerNorm(width, eps, **BLANK)

    def _wire(self, tape: Tape, x: Value, *, padding_mask: Padding | None = None, token_types: Any = None) -> Value:
        added = lookup(tape.backend, self.position_embedding.data, token_positions(x.shape[1], padding_mask, 0))
        if self.type_embedding is not None:
            types = np.zeros(1, np.int64) if token_types is None else token_types
            added = added + lookup(tape.backend, self.type_embedding.data, types)
        return tape.run("norm", self.norm, tape.apply("positions", AddOp(), x, Value(added)))


class _PostNormBlock(Block):
    """`norm(x + attention(x))`, then `norm(x + mlp(x))`."""

    def _wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        x = tape.apply("attention_residual", AddOp(), x, tape.run("attention", self.attention, x, **options))
        x = tape.run("attention_norm", self.attention_norm, x)
        return tape.run("output", self.mlp_norm, tape.apply("mlp_residual", AddOp(), x, tape.run("mlp", self.mlp, x)))


class _Pool(Part):
    """`f(dense(x))` on the first token."""

    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.dense, self.activation = Linear(width, width, **BLANK), activation

    def _wire(self, tape: Tape, x: Value, *, padding_mask: Padding | None = None) -> Value:
        dense = tape.run("dense", self.dense, first_token(tape, x, padding_mask))
        return tape.apply("activation", ActivationOp(self.activation), dense)


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> TextClassifier:
    config = checkpoint._config
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    # DistilBERT's sinusoids are stored like learned positions. The rest are left over from TensorFlow.
    config.ignore("sinusoidal_pos_embds", "tie_weights_", "tie_word_embeddings", "directionality")
    config.ignore(*(key for key in config.values if key.startswith("pooler_")))
    if config.get("model_type") == "bert":
        keys = "hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers", "hidden_act"
        eps, types, depth = config.number("layer_norm_eps", 1e-12), config.size("type_vocab_size", 2), 12
        prefix, block, inner, dense, pooling = "bert", "encoder.layer", _BERT, "bert.pooler.dense", "tanh"
    else:
        keys = "dim", "n_heads", "hidden_dim", "n_layers", "activation"
        eps, types, depth = 1e-12, 0, 6
        prefix, block, inner, dense, pooling = "distilbert", "transformer.layer", _DISTILBERT, "pre_classifier", "relu"
    width, heads, hidden = config.size(keys[0], 768), config.size(keys[1], 12), config.size(keys[2], 3072)
    context = config.size("max_position_embeddings", 512)
    layers = [
        _PostNormBlock(
            LayerNorm(width, eps, **BLANK),
            MultiHeadAttention(width, heads, use_rope=False, **BLANK),
            LayerNorm(width, eps, **BLANK),
            MLP(width, hidden, config.activation(keys[4], "gelu"), gated=False, bias=True),
        )
        for _ in range(config.layer_count(keys[3], depth))
    ]
    stem, pool = _Stem(width, context, types, eps), _Pool(width, pooling)
    network = TextEncoder(config.size("vocab_size", 30522), stem, layers, pool, width, len(read_labels(config)))
    config.check_all_read()

    outer = {
        "embedding": f"{prefix}.embeddings.word_embeddings.weight",
        "stem.position_embedding": f"{prefix}.embeddings.position_embeddings.weight",
        "stem.type_embedding": f"{prefix}.embeddings.token_type_embeddings.weight",
        "stem.norm": f"{prefix}.embeddings.LayerNorm",
        "pool.dense": dense,
    }
    blocks = [f"{prefix}.{block}.{index}" for index in range(len(layers))]
    fill_encoder(checkpoint, network, backend, dtype, outer=outer, blocks=blocks, inner=inner, unused=_UNUSED)
    return TextClassifier(checkpoint, network, context, types)


FAMILIES = [
    Family(model_type="bert", architectures=("BertForSequenceClassification",), load=_load),
    Family(model_type="distilbert", architectures=("DistilBertForSequenceClassification",), load=_load),
]
