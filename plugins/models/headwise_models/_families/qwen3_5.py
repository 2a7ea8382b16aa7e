"""The text model of Qwen3.5: Gated DeltaNet mixed with gated attention, alone or inside a multimodal checkpoint."""

from collections.abc import Mapping
from functools import partial

from headwise import GatedDeltaNet, MultiHeadAttention, RMSNorm, RoPE
from headwise_models.kit import BLANK, LLAMA_TENSORS, MLP, Block, Config, Decoder, Family, Plan, Stored, Table, within

_LINEAR, _FULL = "linear_attention", "full_attention"
_PREFIXES = ("model.language_model.", "language_model.", "model.")
_UNUSED = r".*rotary_emb\.inv_freq|(model\.)?(visual|mtp)\..*"  # the image encoder, and the head that drafts tokens


def _rope(config: Config, head_dim: int) -> tuple[RoPE, int]:
    """The rotation, and the context length."""
    share = "partial_rotary_factor"
    sections = (config.get(key) for key in ("rope_scaling", "rope_parameters"))
    nested = any(isinstance(section, Mapping) and section.get(share) is not None for section in sections)
    # transformers writes its default at the top even when a section has the value that it uses.
    config.values[share] = None if nested else config.get(share)
    # These deal the pairs out to time, height and width, and a text token has one position on all three.
    ignored = ("mrope_section", "mrope_interleaved")
    return config.rope(
        config.size("max_position_embeddings", 32768), head_dim=head_dim, rotary_fraction=0.25, ignored=ignored
    )


def _tensors(layer: GatedDeltaNet | MultiHeadAttention) -> Table:
    if isinstance(layer, MultiHeadAttention):  # one projection holds each head's query and then that head's gate
        both = partial(Stored, "self_attn.q_proj", of=2, groups=layer.num_heads)
        return {"attention.q_proj": both(0), "attention.gate_proj": both(1)}
    rows = [projection.out_features for projection in (layer.q_proj, layer.k_proj, layer.v_proj)]
    delta: Table = {
        **{f"{x}_proj": Stored("in_proj_qkv", part, of=rows) for part, x in enumerate("qkv")},
        **{f"{x}_conv": Stored("conv1d", part, of=rows, row=(1, layer.conv_size or 0)) for part, x in enumerate("qkv")},
        "alpha_proj": "in_proj_a",
        "beta_proj": "in_proj_b",
        "gate_proj": "in_proj_z",
        "log_rate": "A_log",
        "step_bias": "dt_bias",
        "out_norm": "norm",
        "out_proj": "out_proj",
    }
    return within("attention", "linear_attn", delta)


def _build(config: Config) -> Plan:
    if config.get("model_type") == "qwen3_5":
        config.descend("text_config", "vision_config")
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    config.ignore("mamba_ssm_dtype", "mlp_only_layers")
    width, eps = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
    hidden, activation = config.size("intermediate_size"), config.activation("hidden_act", "silu")
    head_dim, key_dim = config.size("head_dim", 256), config.size("linear_key_head_dim", 128)
    rope, context = _rope(config, head_dim)
    attention = partial(
        MultiHeadAttention,
        width,
        config.size("num_attention_heads"),
        causal=True,
        head_dim=head_dim,
        num_kv_heads=config.size("num_key_value_heads", 4),
        rope=rope,
        use_qk_norm=True,
        qk_norm_eps=eps,
        qk_norm_offset=1.0,
        bias=config.flag("attention_bias", False),
        output_gate=True,
    )
    delta = partial(
        GatedDeltaNet,
        width,
        key_dim,
        config.size("linear_value_head_dim", 128),
        num_heads=config.size("linear_num_value_heads", 32),
        num_key_heads=config.size("linear_num_key_heads", 16),
        conv_size=config.size("linear_conv_kernel_dim", 4),
        conv_activation=activation,
        decay="softplus",
        normalize_queries=True,
        scale=key_dim**-0.5,
        gated_norm=True,
        norm_eps=eps,
    )
    count, interval = config.layer_count("num_hidden_layers"), config.size("full_attention_interval", 4)
    usual = [_LINEAR if (index + 1) % interval else _FULL for index in range(count)]
    norm, blocks, tensors = partial(RMSNorm, width, eps, offset=1.0, **BLANK), [], dict(LLAMA_TENSORS)
    for index, kind in enumerate(config.kinds("layer_types", usual, (_LINEAR, _FULL))):
        layer = attention(**BLANK) if kind == _FULL else delta(**BLANK)
        blocks.append(Block(norm(), layer, norm(), MLP(width, hidden, activation, gated=True, bias=False)))
        tensors |= within(f"layers.{index}", f"model.layers.{index}", _tensors(layer))
    network = Decoder(config.size("vocab_size"), width, blocks, norm(), tied=config.flag("tie_word_embeddings", False))
    return Plan(network, "language model", tensors, prefixes=_PREFIXES, unused=_UNUSED, context_length=context)


FAMILIES = [
    Family(
        model_type="qwen3_5_text",
        architectures=("Qwen3_5ForCausalLM", "Qwen3_5TextModel", "Qwen3_5TextForSequenceClassification"),
        build=_build,
    ),
    Family(
        model_type="qwen3_5",
        architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5Model", "Qwen3_5ForSequenceClassification"),
        build=_build,
    ),
]
