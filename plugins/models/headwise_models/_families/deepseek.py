"""DeepSeek-V2 and V3: latent attention, and expert layers after the first few dense ones."""

import re
from collections.abc import Callable
from functools import partial

from headwise import MLA, Backend, RMSNorm, RoPE
from headwise._checks import divides, one_of
from headwise_models._blocks import BLANK, MLP, Block
from headwise_models._checkpoint import Checkpoint, Family, Stored
from headwise_models._config import Config
from headwise_models._decoder import Decoder
from headwise_models._errors import CheckpointError
from headwise_models._experts import Experts, Routing
from headwise_models._families.llama import RENAMED, UNUSED, context_length, locator
from headwise_models._language_model import LanguageModel

_MOST_EXPERTS = 65536  # in all layers together; V3 has 14,848
# Keys about training or serving, and sizes that follow from others.
_IDLE = (
    *("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "output_router_logits"),
    *("num_nextn_predict_layers", "num_mtp_layers", "head_dim", "qk_head_dim", "num_key_value_heads"),
)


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
    if one_of("topk_method", config.get("topk_method", methods[0]), methods) != "greedy":
        groups = 1 if config.is_null("n_group") else config.size("n_group", 8 if v3 else None)
        top_groups = 1 if groups == 1 else config.size("topk_group", 4 if v3 else None)
        if top_groups > groups:
            raise CheckpointError(f"topk_group ({top_groups}) must not exceed n_group ({groups})")
    top_k = config.size("num_experts_per_tok", 8 if v3 else None)
    if top_k > (open_to_it := top_groups * divides("n_group", groups, "n_routed_experts", experts)):
        raise CheckpointError(f"num_experts_per_tok ({top_k}) exceeds the {open_to_it} experts that a token may choose")
    normalize = not config.is_null("norm_topk_prob") and config.flag("norm_topk_prob", v3)
    if normalize and not v3 and "auto_map" in config.values:
        raise CheckpointError(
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
        if number * len(routed) > _MOST_EXPERTS:
            raise CheckpointError(f"n_routed_experts={number} makes more than {_MOST_EXPERTS} experts in all")
        routing = _routing(config, v3, number)
        shared = 0 if config.is_null("n_shared_experts") else config.size("n_shared_experts", 1 if v3 else 2, least=0)
        experts = [mlp(hidden, bias=False) for _ in range(number)]
        return Experts(width, experts, mlp(shared * hidden, bias=bias) if shared else None, routing)

    return [expert_layer() if i in routed else mlp(config.size("intermediate_size"), bias=bias) for i in range(count)]


def _locator(checkpoint: Checkpoint, network: Decoder, prefix: str, tied: bool) -> Callable[[str], str | Stored]:
    """Some tensors hold several of our parameters."""
    layer: MLA = network.layers[0].attention  # type: ignore[assignment]
    latent, heads, key_dim = layer.d_latent, layer.num_heads, layer.head_dim
    shapes = {name: tuple(parameter.data.shape) for name, parameter in network.named_parameters()}
    renamed = {
        **RENAMED,
        "q_down_proj": "q_a_proj",
        "q_norm": "q_a_layernorm",
        "kv_norm": "kv_a_layernorm",
        **dict.fromkeys(["q_proj"] if layer.d_query_latent else [], "q_b_proj"),
        **dict.fromkeys(["kv_down_proj", "k_rope_proj"], "kv_a_proj_with_mqa"),
        **dict.fromkeys(["k_up_proj", "v_up_proj"], "kv_b_proj"),
    }
    plain, present = locator(checkpoint, prefix, tied, renamed), set(checkpoint.tensor_names)

    def locate(name: str) -> str | Stored:
        tensor, shape = plain(name), shapes[name]
        if ".kv_a_proj_with_mqa." in tensor:  # the latent, then the rotary key
            rows = slice(latent) if ".kv_down_proj." in name else slice(latent, None)
            return Stored(tensor, (latent + layer.rope_dim, *shape[1:]), lambda w: w[rows])
        if ".kv_b_proj." in tensor:  # for each head in turn, its key and then its value
            rows = slice(key_dim) if ".k_up_proj." in name else slice(key_dim, None)
            whole = (heads * (key_dim + layer.value_dim), latent)
            return Stored(tensor, whole, lambda w: w.reshape(heads, -1, latent)[:, rows].reshape(shape))
        expert = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", tensor)
        if expert and f"{expert[1]}.gate_up_proj" in present:  # all of a layer's experts in two tensors
            index, number = int(expert[2]), shapes[re.sub(r"experts\..*", "gate.weight", name)][0]
            if expert[3] == "down":  # copied, since a view would keep all that was read
                return Stored(f"{expert[1]}.down_proj", (number, *shape), lambda w: w[index])
            rows = slice(shape[0]) if expert[3] == "gate" else slice(shape[0], None)
            packed = (number, 2 * shape[0], shape[1])
            return Stored(f"{expert[1]}.gate_up_proj", packed, lambda w: w[index, rows])
        return tensor

    return locate


def _read_choice_biases(checkpoint: Checkpoint, network: Decoder, prefix: str) -> list[str]:
    """Returns the names of their tensors."""
    names = []
    for index, block in enumerate(network.layers):
        if isinstance(block.mlp, Experts):
            names.append(name := f"{prefix}layers.{index}.mlp.gate.e_score_correction_bias")
            bias, needed = checkpoint.tensor(name), block.mlp.choice_bias.shape
            if bias.shape != needed:
                raise CheckpointError(f"the tensor {name} has shape {bias.shape}, but the config needs {needed}")
            block.mlp.choice_bias = bias
    return names


def _spare_tensors(checkpoint: Checkpoint) -> list[str]:
    """The layers that draft further tokens, which have an `eh_proj`, and the empty stand-in for no shared expert."""
    names = checkpoint.tensor_names
    drafts = tuple(name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))
    return [
        n for n in names if n.startswith(drafts) or (".shared_experts." in n and 0 in checkpoint._shard(n).shape(n))
    ]


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> LanguageModel:
    config = checkpoint._config
    config.refuse_quantised()  # before building thousands of experts
    config.ignore(*_IDLE)
    v3, width = config.get("model_type") == "deepseek_v3", config.size("hidden_size")
    context = config.size("max_position_embeddings", 4096 if v3 else 2048)
    theta, scaling = config.whole_rope(context)
    halves = v3 and (config.is_null("rope_interleave") or not config.flag("rope_interleave", True))
    rope = RoPE(theta, layout="half" if halves else "interleaved", scaling=scaling, device="reference")
    norm = partial(RMSNorm, width, config.number("rms_norm_eps", 1e-6), **BLANK)
    mlps = _feed_forwards(config, v3, width, config.layer_count("num_hidden_layers"))
    layers = [Block(norm(), _attention(config, width, rope), norm(), mlp) for mlp in mlps]
    tied = config.flag("tie_word_embeddings", False)
    network = Decoder(config.size("vocab_size"), width, layers, norm(), tied=tied)
    config.check_all_read()

    prefix = checkpoint._prefix("model.")
    others = [*(_read_choice_biases(checkpoint, network, prefix) if v3 else []), *_spare_tensors(checkpoint)]
    unused = "|".join([UNUSED, *map(re.escape, others)])
    checkpoint._fill(network, _locator(checkpoint, network, prefix, tied), unused, backend, dtype)
    return LanguageModel(checkpoint, network, context_length(context, scaling))


FAMILIES = [
    Family(model_type=f"deepseek_v{n}", architectures=(f"DeepseekV{n}ForCausalLM", f"DeepseekV{n}Model"), load=_load)
    for n in (2, 3)
]
