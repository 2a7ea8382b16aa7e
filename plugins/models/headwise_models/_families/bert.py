"""BERT and DistilBERT, as sequence classifiers."""

from headwise import LayerNorm, MultiHeadAttention
from headwise_models.kit import BLANK, MLP, Config, DensePool, Encoder, Family, Plan, PostNormBlock, TextStem, within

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


def _build(config: Config) -> Plan:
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
        PostNormBlock(
            LayerNorm(width, eps, **BLANK),
            MultiHeadAttention(width, heads, use_rope=False, **BLANK),
            LayerNorm(width, eps, **BLANK),
            MLP(width, hidden, config.activation(keys[4], "gelu"), gated=False, bias=True),
        )
        for _ in range(config.layer_count(keys[3], depth))
    ]
    stem, pool = TextStem(width, context, types, LayerNorm(width, eps, **BLANK)), DensePool(width, pooling)
    network = Encoder(stem, layers, pool, width, len(config.labels()), vocabulary=config.size("vocab_size", 30522))
    tensors = {
        "embedding": f"{prefix}.embeddings.word_embeddings.weight",
        "stem.position_embedding": f"{prefix}.embeddings.position_embeddings.weight",
        "stem.type_embedding": f"{prefix}.embeddings.token_type_embeddings.weight",
        "stem.norm": f"{prefix}.embeddings.LayerNorm",
        **within("layers.*", f"{prefix}.{block}.*", inner),
        "pool.dense": dense,
        "head": "classifier",
    }
    return Plan(network, "text classifier", tensors, unused=_UNUSED, context_length=context, token_types=types)


FAMILIES = [
    Family(model_type="bert", architectures=("BertForSequenceClassification",), build=_build),
    Family(model_type="distilbert", architectures=("DistilBertForSequenceClassification",), build=_build),
]
