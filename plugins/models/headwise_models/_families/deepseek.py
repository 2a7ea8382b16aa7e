"""DeepSeek-V2 and V3: latent attention, and expert layers after the first few dense ones."""

import re
from functools import partial

from headwise import MLA, RMSNorm, RoPE
from headwise._internal.checks import divides
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Block, CheckpointError, Config, Experts, Family, Plan, Routing, Stored

# Keys about training or serving, and sizes that follow from others.
_IGNORED = (
    *("aux_loss_alpha", "seq_aux", "ep_size", "output_router_logits"),
    *("num_nextn_predict_layers", "num_mtp_layers", "head_dim", "qk_head_dim", "num_key_value_heads"),
)
# The published checkpoints name DeepSeek's own code, which this family and transformers both reproduce.
_OWN_CODE = r"(deepseek-ai/[\w.-]+--)?(configuration|modeling)_deepseek\.DeepseekV[23]\w+"


def _attention(config: Config, width: int, rope: RoPE) -> MLA:
    # The latents' norms keep their default eps, whatever rms_norm_eps says.
    return MLA(
        width,
        config.size("kv_lora_rank", 512),
        config.size("num_attention_heads"),
        causal=True,
        out_proj=True,
        rope_dim=config.size("qk_rope_head_dim", 64),
        rope=rope,
        head_dim=config.size("qk_nope_head_dim", 128),
        value_dim=config.size("v_head_dim", 128),
        d_query_latent=None if config.is_null("q_lora_rank") else config.size("q_lora_rank", 1536),
        latent_norm=True,
        bias=config.flag("attention_bias", False),
        **BLANK,
    )


def _routing(config: Config, v3: bool, experts: int) -> Routing:
    scoring, methods = ("sigmoid", ["noaux_tc"]) if v3 else ("softmax", ["greedy", "group_limited_greedy"])
    config.require("scoring_func", scoring)
    groups = top_groups = 1
    if config.choice("topk_method", methods[0], methods) != "greedy":
        groups = 1 if config.is_null("n_group") else config.size("n_group", 8 if v3 else None)
        top_groups = 1 if groups == 1 else config.size("topk_group", 4 if v3 else None)
        if top_groups > groups:
            raise CheckpointError(f"topk_group ({top_groups}) must not exceed n_group ({groups})")
    top_k = config.size("num_experts_per_tok", 8 if v3 else None)
    if top_k > (open_to_it := top_groups * divides("n_group", groups, "n_routed_experts", experts)):
        raise CheckpointError(f"num_experts_per_tok ({top_k}) exceeds the {open_to_it} experts that a token may choose")
    normalize = not config.is_null("norm_topk_prob") and config.flag("norm_topk_prob", v3)
    if normalize and not v3 and config.values.get("auto_map"):
        raise kit.UnsupportedModelError(
            "norm_topk_prob=true is ambiguous for deepseek_v2: transformers ignores it, but the code that auto_map "
            "names may not; set it to false to compute what transformers does"
        )
    return Routing(
        scoring=scoring,
        top_k=top_k,
        groups=groups,
        top_groups=top_groups,
        group_rank=2 if v3 else 1,
        normalize=normalize and v3,
        scale=config.number("routed_scaling_factor", 2.5 if v3 else 1.0),
        biased=v3,
    )


def _feed_forwards(config: Config, v3: bool, width: int, count: int) -> list[MLP | Experts]:
    mlp = partial(MLP, width, activation=config.activation("hidden_act", "silu"), gated=True)
    bias = not v3 and config.flag("mlp_bias", False)
    first, period = config.size("first_k_dense_replace", 3 if v3 else 0, least=0), config.size("moe_layer_freq", 1)
    routed = [] if config.is_null("n_routed_experts") else [i for i in range(first, count) if i % period == 0]
    # Which of these matter depends on the kinds of layer that there are, and on the method of routing.
    config.ignore("intermediate_size", "moe_intermediate_size", "n_shared_experts", "num_experts_per_tok", "n_group")
    config.ignore("topk_group", "topk_method", "scoring_func", "norm_topk_prob", "routed_scaling_factor")

    def expert_layer() -> Experts:
        number, hidden = config.size("n_routed_experts", 256 if v3 else 64), config.size("moe_intermediate_size")
        if number * len(routed) > Experts.MOST:
            raise CheckpointError(f"n_routed_experts={number} makes more than {Experts.MOST} experts in all")
        routing = _routing(config, v3, number)
        shared = 0 if config.is_null("n_shared_experts") else config.size("n_shared_experts", 1 if v3 else 2, least=0)
        experts = [mlp(hidden, bias=False, expert=True) for _ in range(number)]
        return Experts(width, experts, mlp(shared * hidden, bias=bias, expert=True) if shared else None, routing)

    return [expert_layer() if i in routed else mlp(config.size("intermediate_size"), bias=bias) for i in range(count)]


def _tensors(layer: MLA, experts: int) -> kit.Table:
    down = partial(Stored, "self_attn.kv_a_proj_with_mqa", of=(layer.d_latent, layer.rope_dim))
    up = partial(Stored, "self_attn.kv_b_proj", of=(layer.head_dim, layer.value_dim), groups=layer.num_heads)
    block: kit.Table = {
        "attention.q_down_proj": "self_attn.q_a_proj",
        "attention.q_norm": "self_attn.q_a_layernorm",
        "attention.q_proj": "self_attn.q_b_proj" if layer.d_query_latent else "self_attn.q_proj",
        "attention.kv_down_proj": down(0),
        "attention.k_rope_proj": down(1),
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        "attention.k_up_proj": up(0),
        "attention.v_up_proj": up(1),
        "mlp.choice_bias": "mlp.gate.e_score_correction_bias",
    }
    routed = kit.within("layers.*.mlp.experts", "model.layers.*.mlp.experts", kit.expert_tensors(experts))
    return {**kit.LLAMA_TENSORS, **kit.within("layers.*", "model.layers.*", block), **routed}


def _unused(checkpoint: kit.Checkpoint) -> str:
    """The layers that draft further tokens, which have an `eh_proj`, and the empty stand-in for no shared expert."""
    names = checkpoint.tensor_names
    drafts = tuple(name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))
    spare = [n for n in names if n.startswith(drafts) or (".shared_experts." in n and 0 in checkpoint.shape(n))]
    return "|".join([r".*rotary_emb\.inv_freq", *map(re.escape, spare)])


def _build(config: Config) -> Plan:
    config.ignore(*_IGNORED)
    code = config.values.get("auto_map")
    if isinstance(code, dict) and all(re.fullmatch(_OWN_CODE, str(name)) for name in code.values()):
        config.ignore("auto_map")
    v3, width = config.get("model_type") == "deepseek_v3", config.size("hidden_size")
    halves = v3 and (config.is_null("rope_interleave") or not config.flag("rope_interleave", True))
    context = config.size("max_position_embeddings", 4096 if v3 else 2048)
    rope, context = config.rope(context, layout="half" if halves else "interleaved")
    norm = partial(RMSNorm, width, config.number("rms_norm_eps", 1e-6), **BLANK)
    mlps = _feed_forwards(config, v3, width, config.layer_count("num_hidden_layers"))
    attention = [_attention(config, width, rope) for _ in mlps]
    layers = [Block(norm(), layer, norm(), mlp) for layer, mlp in zip(attention, mlps, strict=True)]
    tied = config.flag("tie_word_embeddings", False)
    network = kit.Decoder(config.size("vocab_size"), width, layers, norm(), tied=tied)
    tensors = _tensors(attention[0], max(len(mlp.experts) if isinstance(mlp, Experts) else 0 for mlp in mlps))
    return Plan(network, "language model", tensors, prefixes=["model."], unused=_unused, context_length=context)


FAMILIES = [
    Family(
        model_type=f"deepseek_v{n}",
        architectures=(f"DeepseekV{n}ForCausalLM", f"DeepseekV{n}Model", f"DeepseekV{n}ForSequenceClassification"),
        build=_build,
    )
    for n in (2, 3)
]
