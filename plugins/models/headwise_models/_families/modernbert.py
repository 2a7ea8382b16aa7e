"""ModernBERT (Warner et al. 2024): a pre-norm encoder with rotary positions, whose layers mostly look nearby."""

from collections.abc import Mapping
from functools import partial

from headwise import LayerNorm, Module, MultiHeadAttention, RoPE
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Block, Chain, CheckpointError, Config, Family, Plan, Stored, Table, within

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_BLOCK: Table = {
    "attention_norm": "attn_norm",
    **{f"attention.{x}_proj": Stored("attn.Wqkv", part, of=3) for part, x in enumerate("qkv")},
    "attention.out_proj": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "mlp.gate_proj": Stored("mlp.Wi", 0, of=2),
    "mlp.up_proj": Stored("mlp.Wi", 1, of=2),
    "mlp.down_proj": "mlp.Wo",
}
_TENSORS: Table = {
    "embedding": "model.embeddings.tok_embeddings.weight",
    "stem.norm": "model.embeddings.norm",
    **within("layers.*", "model.layers.*", _BLOCK),
    "pool.norm": "model.final_norm",
    "pool.transform": "head",
}
# Published configs have the first two, which transformers does not read. The rest are about speed and training.
_IGNORED = (
    *("layer_norm_eps", "position_embedding_type", "initializer_cutoff_factor", "deterministic_flash_attn"),
    *("reference_compile", "repad_logits_with_grad", "sparse_prediction", "sparse_pred_ignore_index"),
)


def _ropes(config: Config, context: int) -> dict[str, RoPE]:
    """The rotation of each kind of layer. Older configs have a flat key for each."""
    nested = config.get("rope_parameters", {})
    if not isinstance(nested, Mapping) or nested.keys() - {_LOCAL, _GLOBAL}:
        raise CheckpointError(f"rope_parameters must have an object for {_LOCAL} and for {_GLOBAL}, got {nested!r}")
    global_theta, scaling = config.get("global_rope_theta"), config.get("rope_scaling")
    local_theta = config.get("global_rope_theta", 160000.0) if config.is_null("local_rope_theta") else None
    thetas = {_GLOBAL: (global_theta, 160000.0), _LOCAL: (config.get("local_rope_theta", local_theta), 10000.0)}
    return {
        kind: Config({"rope_theta": theta, "rope_scaling": scaling, "rope_parameters": nested.get(kind)}).rope(
            context, theta=usual
        )[0]
        for kind, (theta, usual) in thetas.items()
    }


def _build(config: Config) -> Plan:
    config.ignore(*_IGNORED)
    task, width = kit.encoder_task(config), config.size("hidden_size", 768)
    context, hidden = config.size("max_position_embeddings", 8192), config.size("intermediate_size", 1152)
    norm = partial(LayerNorm, width, config.number("norm_eps", 1e-5), bias=config.flag("norm_bias", False), **BLANK)
    heads, bias = config.size("num_attention_heads", 12), config.flag("attention_bias", False)
    ropes, half_window = _ropes(config, context), config.size("local_attention", 128) // 2
    period, windows = config.size("global_attn_every_n_layers", 3), {_GLOBAL: None, _LOCAL: (half_window, half_window)}
    usual = [_LOCAL if index % period else _GLOBAL for index in range(config.layer_count("num_hidden_layers", 22))]
    activation = config.activation("hidden_activation", "gelu")
    layers = [
        Block(
            norm() if index else Chain(),  # the first follows the stem's
            MultiHeadAttention(width, heads, rope=ropes[kind], window=windows[kind], bias=bias, **BLANK),
            norm(),
            MLP(width, hidden, activation, gated=True, bias=config.flag("mlp_bias", False)),
        )
        for index, kind in enumerate(config.kinds("layer_types", usual, (_LOCAL, _GLOBAL)))
    ]
    pooling = config.choice("classifier_pooling", "cls", ("cls", "mean"))
    transform = kit.word_transform(
        width, config.activation("classifier_activation", "gelu"), norm(), bias=config.flag("classifier_bias", False)
    )
    end: dict[str, Module] = {"norm": norm()}
    end |= {"tokens": kit.Pool(pooling)} if task == "text classifier" else {}
    end |= {} if task == "sentence embedder" else {"transform": transform}
    is_masked_lm = task == "masked language model"
    has_bias, vocabulary = config.flag("decoder_bias", True) or not is_masked_lm, config.size("vocab_size", 50368)
    network = kit.text_encoder(config, Chain(norm=norm()), layers, Chain(**end), width, vocabulary, bias=has_bias)
    tensors = {**_TENSORS, "head": "decoder" if is_masked_lm else "classifier"}
    return Plan(network, task, tensors, prefixes=["model."], context_length=context)


FAMILIES = [Family(model_type="modernbert", architectures=kit.encoder_architectures("ModernBert"), build=_build)]
