"""Gemma 2, and the text model of Gemma 3, alone or inside a multimodal checkpoint."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from headwise import Module, MultiHeadAttention, RMSNorm, RoPE
from headwise.ops import Tape, Value
from headwise_models.kit import BLANK, LLAMA_TENSORS, MLP, Block, CheckpointError, Config, Decoder, Family, Plan, Table

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_TENSORS: Table = {
    **LLAMA_TENSORS,
    "layers.*.attention_output_norm": "model.layers.*.post_attention_layernorm",
    "layers.*.mlp_norm": "model.layers.*.pre_feedforward_layernorm",
    "layers.*.mlp_output_norm": "model.layers.*.post_feedforward_layernorm",
    "head": ["lm_head", "language_model.lm_head"],
}
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
_UNUSED = r".*rotary_emb\.inv_freq|(model\.)?(vision_tower|multi_modal_projector)\..*"
# The first two are older spellings, which transformers does not read. The rest are for images.
_IGNORED = (
    *("hidden_act", "sliding_window_size"),
    *("mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index"),
)


class _Block(Block):
    """Its attention and its MLP each have a norm after them, as well as before."""

    def __init__(self, norm: Callable[[], Module], attention: Module, mlp: Module) -> None:
        super().__init__(norm(), attention, norm(), mlp)
        self.attention_output_norm, self.mlp_output_norm = norm(), norm()

    def attend(self, tape: Tape, x: Value, last: int | None = None, **options: Any) -> Value:
        return tape.run("attention_output_norm", self.attention_output_norm, super().attend(tape, x, last, **options))

    def feed_forward(self, tape: Tape, x: Value) -> Value:
        return tape.run("mlp_output_norm", self.mlp_output_norm, super().feed_forward(tape, x))


def _ropes(config: Config, context: int) -> tuple[RoPE, RoPE, int]:
    """Gemma 3's local rotation, its global one, and the context length. Older configs spell them in flat keys."""
    nested = config.get("rope_parameters", {})
    if not isinstance(nested, Mapping) or nested.keys() - {_LOCAL, _GLOBAL}:
        raise CheckpointError(f"rope_parameters must have an object for {_LOCAL} and for {_GLOBAL}, got {nested!r}")
    local_rope = {"rope_theta": config.get("rope_local_base_freq"), "rope_parameters": nested.get(_LOCAL)}
    global_rope = {key: config.get(key) for key in ("rope_theta", "rope_scaling")} | {
        "rope_parameters": nested.get(_GLOBAL)
    }
    return Config(local_rope).rope(context)[0], *Config(global_rope).rope(context, theta=1e6)


def _cap(config: Config, key: str, default: float | None) -> float | None:
    return None if config.is_null(key) or config.get(key, default) is None else config.number(key, default)


def _build(config: Config) -> Plan:
    is_gemma2 = config.get("model_type") == "gemma2"
    if config.get("model_type") == "gemma3":
        config.descend("text_config", "vision_config")
        config.require("final_logit_softcapping", None)  # transformers would drop it
    config.require("use_bidirectional_attention", False)
    config.ignore(*_IGNORED)
    width, eps = config.size("hidden_size", 2304), config.number("rms_norm_eps", 1e-6)
    if is_gemma2:
        global_rope, context = config.rope(config.size("max_position_embeddings", 8192))
        local_rope, period = global_rope, 2
        config.require("sliding_window_pattern", 2)
    else:
        local_rope, global_rope, context = _ropes(config, config.size("max_position_embeddings", 131072))
        period = config.size("sliding_window_pattern", 6)
        config.require("attn_logit_softcapping", None)  # likewise
    attention = partial(
        MultiHeadAttention,
        width,
        config.size("num_attention_heads", 8),
        causal=True,
        head_dim=config.size("head_dim", 256),
        num_kv_heads=config.size("num_key_value_heads", 4),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        softcap=_cap(config, "attn_logit_softcapping", 50.0 if is_gemma2 else None),
        use_qk_norm=not is_gemma2,
        qk_norm_eps=eps,
        qk_norm_offset=1.0,
        bias=config.flag("attention_bias", False),
        **BLANK,
    )
    usual = [_LOCAL if (i + 1) % period else _GLOBAL for i in range(config.layer_count("num_hidden_layers", 26))]
    kinds, window = config.kinds("layer_types", usual, (_LOCAL, _GLOBAL)), config.size("sliding_window", 4096)
    if _LOCAL in kinds and config.is_null("sliding_window"):
        raise CheckpointError(f"sliding_window is null, but some layers are {_LOCAL}")
    hidden, activation = config.size("intermediate_size", 9216), config.activation("hidden_activation", "gelu_new")
    norm = partial(RMSNorm, width, eps, offset=1.0, **BLANK)
    layers = [
        _Block(
            norm,
            attention(rope=local_rope, window=window) if kind == _LOCAL else attention(rope=global_rope),
            MLP(width, hidden, activation, gated=True, bias=False),
        )
        for kind in kinds
    ]
    vocabulary = config.size("vocab_size", 256000 if is_gemma2 else 262208)
    network = Decoder(vocabulary, width, layers, norm(), tied=config.flag("tie_word_embeddings", True))
    network.embedding_scale = width**0.5
    network.logit_cap = _cap(config, "final_logit_softcapping", 30.0 if is_gemma2 else None)
    return Plan(network, "language model", _TENSORS, prefixes=_PREFIXES, unused=_UNUSED, context_length=context)


FAMILIES = [
    Family(
        model_type="gemma2",
        architectures=("Gemma2ForCausalLM", "Gemma2Model", "Gemma2ForSequenceClassification"),
        build=_build,
    ),
    Family(
        model_type="gemma3_text",
        architectures=("Gemma3ForCausalLM", "Gemma3TextModel", "Gemma3TextForSequenceClassification"),
        build=_build,
    ),
    Family(
        model_type="gemma3",
        architectures=("Gemma3ForConditionalGeneration", "Gemma3Model", "Gemma3ForSequenceClassification"),
        build=_build,
    ),
]
