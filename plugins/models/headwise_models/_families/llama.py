"""Llama, and the families that differ from it by a few options: Mistral, Qwen2 and Qwen3."""

from headwise import MultiHeadAttention, RMSNorm
from headwise_models.kit import BLANK, LLAMA_TENSORS, MLP, Block, Config, Decoder, Family, Plan

_UNUSED = r".*rotary_emb\.inv_freq"


def _windows(config: Config, family: str, count: int) -> list[int | None]:
    """Each layer's sliding window."""
    if family == "llama":
        return [None] * count
    window = None if config.is_null("sliding_window") else config.size("sliding_window", 4096)
    first = 0 if family == "mistral" else config.size("max_window_layers", 28, least=0)
    if family != "mistral" and not config.flag("use_sliding_window", False):
        window = None
    usual = ["sliding_attention" if window and i >= first else "full_attention" for i in range(count)]
    kinds = config.kinds("layer_types", usual, ["full_attention", *(["sliding_attention"] if window else [])])
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _build(config: Config) -> Plan:
    family, width, heads = config.get("model_type"), config.size("hidden_size"), config.size("num_attention_heads")
    eps, tied = config.number("rms_norm_eps", 1e-6), config.flag("tie_word_embeddings", False)
    context = config.size("max_position_embeddings", {"llama": 2048, "mistral": 131072}.get(family, 32768))
    rope, context = config.rope(context)
    bias = family == "qwen2" or (family != "mistral" and config.flag("attention_bias", False))
    attention = {
        "head_dim": config.size("head_dim", 128 if family == "qwen3" else width // heads),
        "num_kv_heads": config.size("num_key_value_heads", heads),
        "rope": rope,
        "use_qk_norm": family == "qwen3",
        "qk_norm_eps": eps,
        "bias": bias,
        "out_bias": bias and family != "qwen2",
        **BLANK,
    }
    hidden, activation = config.size("intermediate_size"), config.activation("hidden_act", "silu")
    layers = [
        Block(
            RMSNorm(width, eps, **BLANK),
            MultiHeadAttention(width, heads, causal=True, window=window, **attention),
            RMSNorm(width, eps, **BLANK),
            MLP(width, hidden, activation, gated=True, bias=family == "llama" and config.flag("mlp_bias", False)),
        )
        for window in _windows(config, family, config.layer_count("num_hidden_layers"))
    ]
    network = Decoder(config.size("vocab_size"), width, layers, RMSNorm(width, eps, **BLANK), tied=tied)
    return Plan(network, "language model", LLAMA_TENSORS, prefixes=["model."], unused=_UNUSED, context_length=context)


FAMILIES = [
    Family(model_type=name.lower(), architectures=(f"{name}ForCausalLM", f"{name}Model"), build=_build)
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
]
