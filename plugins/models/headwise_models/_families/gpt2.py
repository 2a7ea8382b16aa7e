"""GPT-2."""

from headwise import LayerNorm, MultiHeadAttention
from headwise._internal.checks import divides
from headwise_models.kit import BLANK, MLP, Block, Config, Decoder, Family, Plan, Stored, Table, within

_BLOCK: Table = {
    "attention_norm": "ln_1",
    **{f"attention.{x}_proj": Stored("attn.c_attn", part, of=3, transposed=True) for part, x in enumerate("qkv")},
    "attention.out_proj": Stored("attn.c_proj", transposed=True),
    "mlp_norm": "ln_2",
    "mlp.up_proj": Stored("mlp.c_fc", transposed=True),
    "mlp.down_proj": Stored("mlp.c_proj", transposed=True),
}
_TENSORS: Table = {
    "embedding": "transformer.wte.weight",
    "position_embedding": "transformer.wpe.weight",
    **within("layers.*", "transformer.h.*", _BLOCK),
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
_UNUSED = r".*\.attn\.(masked_)?bias"


def _build(config: Config) -> Plan:
    config.require("add_cross_attention", False)
    config.ignore("is_decoder", "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    width, heads, context = config.size("n_embd", 768), config.size("n_head", 12), config.size("n_positions", 1024)
    eps, tied = config.number("layer_norm_epsilon", 1e-5), config.flag("tie_word_embeddings", True)
    hidden, activation = config.size("n_inner", 4 * width), config.activation("activation_function", "gelu_new")
    scale = divides("n_head", heads, "n_embd", width) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    layers = [
        Block(
            LayerNorm(width, eps, **BLANK),
            MultiHeadAttention(
                width, heads, use_rope=False, causal=True, scale=scale / (depth if by_depth else 1), **BLANK
            ),
            LayerNorm(width, eps, **BLANK),
            MLP(width, hidden, activation, gated=False, bias=True),
        )
        for depth in range(1, config.layer_count("n_layer", 12) + 1)
    ]
    config.aliases(hidden_size=width, num_attention_heads=heads, num_hidden_layers=len(layers))
    config.aliases(max_position_embeddings=context)
    vocabulary = config.size("vocab_size", 50257)
    network = Decoder(vocabulary, width, layers, LayerNorm(width, eps, **BLANK), tied=tied, positions=context)
    return Plan(network, "language model", _TENSORS, prefixes=["transformer."], unused=_UNUSED, context_length=context)


FAMILIES = [
    Family(
        model_type="gpt2", architectures=("GPT2LMHeadModel", "GPT2Model", "GPT2ForSequenceClassification"), build=_build
    )
]
