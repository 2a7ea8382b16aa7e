"""Llama, and the families that differ from it by a few options: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from functools import partial

from headwise import MultiHeadAttention, RMSNorm
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Block, CheckpointError, Config, Decoder, Experts, Family, Plan, Routing

_NAMES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}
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
    if family == "qwen3_moe":  # it has a window in every layer, or in none
        config.require("layer_types", ["sliding_attention" if window else "full_attention"] * count)
        return [window] * count
    kinds = config.kinds("layer_types", usual, ["full_attention", *(["sliding_attention"] if window else [])])
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _experts(config: Config, mlp: partial[MLP], width: int, count: int) -> dict[int, Experts]:
    """Qwen3-MoE's layers of experts, by their index."""
    config.ignore("router_aux_loss_coef", "output_router_logits")
    number = config.size("num_experts", config.size("num_local_experts", 128, least=0), least=0)
    if (renamed := config.get("num_local_experts", number)) != number:  # its name since transformers 5
        raise CheckpointError(f"num_experts is {number}, but num_local_experts is {renamed}")
    dense, step = config.get("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list) or not all(isinstance(index, int) for index in dense):
        raise CheckpointError(f"mlp_only_layers must be a list of indices, got {dense!r}")
    routed = [index for index in range(step - 1, count, step) if number and index not in dense]
    top_k, hidden = config.size("num_experts_per_tok", 8), config.size("moe_intermediate_size", 768)
    if routed and not top_k <= number <= Experts.MOST // len(routed):
        raise CheckpointError(
            f"num_experts ({number}) must be at least num_experts_per_tok ({top_k}), and make at most {Experts.MOST} "
            "experts in all"
        )
    routing = Routing(scoring="softmax", top_k=top_k, normalize=config.flag("norm_topk_prob", False))
    return {i: Experts(width, [mlp(hidden, expert=True) for _ in range(number)], None, routing) for i in routed}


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
        "use_qk_norm": family in ("qwen3", "qwen3_moe"),
        "qk_norm_eps": eps,
        "bias": bias,
        "out_bias": bias and family != "qwen2",
        **BLANK,
    }
    hidden, activation = config.size("intermediate_size"), config.activation("hidden_act", "silu")
    mlp = partial(
        MLP, width, activation=activation, gated=True, bias=family == "llama" and config.flag("mlp_bias", False)
    )
    count = config.layer_count("num_hidden_layers")
    routed = _experts(config, mlp, width, count) if family == "qwen3_moe" else {}
    layers = [
        Block(
            RMSNorm(width, eps, **BLANK),
            MultiHeadAttention(width, heads, causal=True, window=window, **attention),
            RMSNorm(width, eps, **BLANK),
            routed[index] if index in routed else mlp(hidden),
        )
        for index, window in enumerate(_windows(config, family, count))
    ]
    network = Decoder(config.size("vocab_size"), width, layers, RMSNorm(width, eps, **BLANK), tied=tied)
    stacked = kit.expert_tensors(max((len(layer.experts) for layer in routed.values()), default=0))
    tensors = {**kit.LLAMA_TENSORS, **kit.within("layers.*.mlp.experts", "model.layers.*.mlp.experts", stacked)}
    return Plan(network, "language model", tensors, prefixes=["model."], unused=_UNUSED, context_length=context)


FAMILIES = [
    Family(
        model_type=kind,
        architectures=(f"{name}ForCausalLM", f"{name}Model", f"{name}ForSequenceClassification"),
        build=_build,
    )
    for kind, name in _NAMES.items()
]
