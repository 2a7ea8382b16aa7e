"""The text model of Qwen3.5: Gated DeltaNet mixed with gated attention, alone or inside a multimodal checkpoint."""

from collections.abc import Callable, Mapping

from headwise import Backend, GatedDeltaNet, Module, MultiHeadAttention, RMSNorm, RoPE
from headwise_models._blocks import BLANK, MLP, Block
from headwise_models._checkpoint import Checkpoint, Family, Stored
from headwise_models._config import Config
from headwise_models._decoder import Decoder
from headwise_models._errors import CheckpointError
from headwise_models._families.llama import UNUSED, context_length, locator
from headwise_models._language_model import LanguageModel

_LINEAR, _FULL = "linear_attention", "full_attention"
_UNUSED = rf"{UNUSED}|(model\.)?(visual|mtp)\..*"  # the image encoder, and the head that drafts later tokens
_DELTA_TENSORS = {
    "alpha_proj.weight": "in_proj_a.weight",
    "beta_proj.weight": "in_proj_b.weight",
    "gate_proj.weight": "in_proj_z.weight",
    "log_rate": "A_log",
    "out_norm.weight": "norm.weight",
    "step_bias": "dt_bias",
}


def _layer_types(config: Config) -> list[str]:
    count, interval = config.layer_count("num_hidden_layers"), config.size("full_attention_interval", 4)
    kinds = config.get("layer_types", [_LINEAR if (index + 1) % interval else _FULL for index in range(count)])
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in (_LINEAR, _FULL) for kind in kinds):
        raise CheckpointError(f"layer_types must be {count} of {_LINEAR} or {_FULL}, got {kinds!r}")
    return kinds


def _rope(config: Config, head_dim: int) -> tuple[RoPE, int]:
    """The rotation, and the context length."""
    share = "partial_rotary_factor"
    sections = (config.get(key) for key in ("rope_scaling", "rope_parameters"))
    nested = any(isinstance(section, Mapping) and section.get(share) is not None for section in sections)
    # transformers writes its default at the top even when a section has the value that it uses.
    config.values[share] = None if nested else config.get(share, 0.25)
    context = config.size("max_position_embeddings", 32768)
    theta, scaling, turned = config.rope(context)
    # These deal the pairs out to time, height and width, and a text token has one position on all three.
    scaling = {key: value for key, value in scaling.items() if key not in ("mrope_section", "mrope_interleaved")}
    rope = RoPE(theta, layout="half", rotary_dim=int(head_dim * turned), scaling=scaling, device="reference")
    return rope, context_length(context, scaling)


def _mixers(config: Config, width: int, eps: float) -> tuple[dict[str, Callable[[], Module]], int]:
    """What builds the attention layer of each layer type, and the context length."""
    heads, head_dim = config.size("num_attention_heads"), config.size("head_dim", 256)
    rope, context = _rope(config, head_dim)
    attention = {
        "head_dim": head_dim,
        "num_kv_heads": config.size("num_key_value_heads", 4),
        "rope": rope,
        "use_qk_norm": True,
        "qk_norm_eps": eps,
        "qk_norm_offset": 1.0,
        "bias": config.flag("attention_bias", False),
        "output_gate": True,
        **BLANK,
    }
    key_dim, value_dim = config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128)
    delta = {
        "num_heads": config.size("linear_num_value_heads", 32),
        "num_key_heads": config.size("linear_num_key_heads", 16),
        "conv_size": config.size("linear_conv_kernel_dim", 4),
        "conv_activation": config.activation("hidden_act", "silu"),
        "decay": "softplus",
        "normalize_queries": True,
        "scale": key_dim**-0.5,
        "gated_norm": True,
        "norm_eps": eps,
        **BLANK,
    }
    builders: dict[str, Callable[[], Module]] = {
        _FULL: lambda: MultiHeadAttention(width, heads, causal=True, **attention),
        _LINEAR: lambda: GatedDeltaNet(width, key_dim, value_dim, **delta),
    }
    return builders, context


def _delta_tensor(layer: GatedDeltaNet, stem: str, name: str) -> str | Stored:
    """q, k and v are stored one above the other, in one projection and in one convolution."""
    if name[:2] not in ("q_", "k_", "v_"):
        return stem + _DELTA_TENSORS.get(name, name)
    keys = layer.k_proj.out_features
    total = 2 * keys + layer.v_proj.out_features
    rows = {"q": slice(keys), "k": slice(keys, 2 * keys), "v": slice(2 * keys, total)}[name[0]]
    if layer.conv_size is not None and "conv" in name:
        return Stored(f"{stem}conv1d.weight", (total, 1, layer.conv_size), lambda tensor: tensor[rows, 0])
    return Stored(f"{stem}in_proj_qkv.weight", (total, layer.d_model), lambda tensor: tensor[rows])


def _query_or_gate(layer: MultiHeadAttention, stem: str, name: str) -> Stored:
    """One projection holds each head's query and then that head's gate."""
    projection, _, kind = name.partition(".")
    half, inputs = ("q_proj", "gate_proj").index(projection), (layer.d_model,) if kind == "weight" else ()
    return Stored(
        f"{stem}q_proj.{kind}",
        (2 * layer.q_proj.out_features, *inputs),
        lambda tensor: tensor.reshape(layer.num_heads, 2, layer.head_dim, *inputs)[:, half].reshape(-1, *inputs),
    )


def _locator(checkpoint: Checkpoint, blocks: list[Block], tied: bool) -> Callable[[str], str | Stored]:
    prefix = checkpoint._prefix("model.language_model.", "language_model.", "model.")
    as_in_llama = locator(checkpoint, prefix, tied)

    def locate(name: str) -> str | Stored:
        block, found, inner = name.partition(".attention.")
        layer = blocks[int(block.removeprefix("layers."))].attention if found else None
        if isinstance(layer, GatedDeltaNet):
            return _delta_tensor(layer, f"{prefix}{block}.linear_attn.", inner)
        if isinstance(layer, MultiHeadAttention) and inner.startswith(("q_proj.", "gate_proj.")):
            return _query_or_gate(layer, f"{prefix}{block}.self_attn.", inner)
        return as_in_llama(name)

    return locate


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> LanguageModel:
    if checkpoint.config["model_type"] == "qwen3_5":
        checkpoint._use_text_config()
    config = checkpoint._config
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    config.ignore("mamba_ssm_dtype", "mlp_only_layers", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    width, eps = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
    hidden, activation = config.size("intermediate_size"), config.activation("hidden_act", "silu")
    tied = config.flag("tie_word_embeddings", False)
    mixers, context = _mixers(config, width, eps)

    def norm() -> RMSNorm:
        return RMSNorm(width, eps, offset=1.0, **BLANK)

    blocks = [
        Block(norm(), mixers[kind](), norm(), MLP(width, hidden, activation, gated=True, bias=False))
        for kind in _layer_types(config)
    ]
    network = Decoder(config.size("vocab_size"), width, blocks, norm(), tied=tied)
    config.check_all_read()
    checkpoint._fill(network, _locator(checkpoint, blocks, tied), _UNUSED, backend, dtype)
    return LanguageModel(checkpoint, network, context)


FAMILIES = [
    Family(model_type="qwen3_5_text", architectures=("Qwen3_5ForCausalLM", "Qwen3_5TextModel"), load=_load),
    Family(model_type="qwen3_5", architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5Model"), load=_load),
]
