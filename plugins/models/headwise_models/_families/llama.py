"""Llama, and the families that differ from it by a few options: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Mapping
from typing import Any

from headwise import Backend, MultiHeadAttention, RMSNorm, RoPE
from headwise_models._blocks import BLANK, MLP, Block
from headwise_models._checkpoint import Checkpoint, Family
from headwise_models._config import Config
from headwise_models._decoder import Decoder
from headwise_models._errors import CheckpointError
from headwise_models._language_model import LanguageModel

RENAMED = {
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "out_proj": "o_proj",
}
UNUSED = r".*rotary_emb\.inv_freq|lm_head\.weight"


def locator(
    checkpoint: Checkpoint, prefix: str, tied: bool, renamed: Mapping[str, str] = RENAMED
) -> Callable[[str], str]:
    """From a parameter's name to its tensor's, in a checkpoint laid out like Llama's."""
    embedding = f"{prefix}embed_tokens.weight"
    ends = {
        "embedding": checkpoint._tied_embedding(embedding, "lm_head.weight") if tied else embedding,
        "head.weight": "lm_head.weight",
    }
    return lambda name: ends.get(name) or prefix + ".".join(renamed.get(part, part) for part in name.split("."))


def context_length(declared: int, scaling: Mapping[str, Any]) -> int:
    """YaRN is often switched on without raising max_position_embeddings."""
    if scaling.get("rope_type") != "yarn":
        return declared
    return max(declared, int(scaling["factor"] * scaling["original_max_position_embeddings"]))


def _windows(config: Config, family: str, count: int) -> list[int | None]:
    """Each layer's sliding window."""
    if family == "llama":
        return [None] * count
    window = None if config.is_null("sliding_window") else config.size("sliding_window", 4096)
    first = 0 if family == "mistral" else config.size("max_window_layers", 28, least=0)
    if family != "mistral" and not config.flag("use_sliding_window", False):
        window = None
    kinds = config.get(
        "layer_types", ["sliding_attention" if window and i >= first else "full_attention" for i in range(count)]
    )
    known = ("full_attention", "sliding_attention") if window else ("full_attention",)
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise CheckpointError(f"layer_types must be {count} of {' or '.join(known)}, got {kinds!r}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> LanguageModel:
    config = checkpoint._config
    family, width, heads = config.get("model_type"), config.size("hidden_size"), config.size("num_attention_heads")
    eps, tied = config.number("rms_norm_eps", 1e-6), config.flag("tie_word_embeddings", False)
    context = config.size("max_position_embeddings", {"llama": 2048, "mistral": 131072}.get(family, 32768))
    theta, scaling = config.whole_rope(context)
    bias = family == "qwen2" or (family != "mistral" and config.flag("attention_bias", False))
    attention = {
        "head_dim": config.size("head_dim", 128 if family == "qwen3" else width // heads),
        "num_kv_heads": config.size("num_key_value_heads", heads),
        "rope": RoPE(theta, layout="half", scaling=scaling, device="reference"),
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
    config.check_all_read()
    checkpoint._fill(network, locator(checkpoint, checkpoint._prefix("model."), tied), UNUSED, backend, dtype)
    return LanguageModel(checkpoint, network, context_length(context, scaling))


FAMILIES = [
    Family(model_type=name.lower(), architectures=(f"{name}ForCausalLM", f"{name}Model"), load=_load)
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
]
