"""Loads the weights of a `torch.nn.MultiheadAttention`."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from headwise import ConfigError, MultiHeadAttention
from headwise_torch._drop_in import MultiheadAttention, _disable_fast_path

_WEIGHTS = (
    "in_proj_weight",
    "q_proj_weight",
    "k_proj_weight",
    "v_proj_weight",
    "in_proj_bias",
    "out_proj.weight",
    "out_proj.bias",
)


def from_torch_attention(attention: nn.MultiheadAttention, **options: Any) -> MultiHeadAttention:
    """A layer that computes `attention(x, x, x)[0]`, batch first, with a copy of the weights.

    `options`, such as `causal`, `device` and `dtype`, go to `MultiHeadAttention`. The device, dtype and dropout are by
    default those of `attention`. It is not an `nn.Module`: to train it with torch, pass it to `as_torch_module`.
    """
    if not isinstance(attention, nn.MultiheadAttention):
        raise ConfigError(f"attention must be a torch.nn.MultiheadAttention, got a {type(attention).__name__}")
    unsupported = {
        "a kdim that is not its vdim": attention.kdim != attention.vdim,
        "add_bias_kv": attention.bias_k is not None,
        "add_zero_attn": attention.add_zero_attn,
    }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise ConfigError(f"attention was built with {' and '.join(used)}, which MultiHeadAttention does not have")
    _check_nothing_is_added(attention)

    out_proj = {"out_proj.weight": attention.out_proj.weight, "out_proj.bias": attention.out_proj.bias}
    tensors = {name: tensor for name, tensor in out_proj.items() if tensor is not None}
    separate = {f"{letter}_proj.weight": _weight_in_use(attention, f"{letter}_proj_weight") for letter in "qkv"}
    tensors |= {name: tensor for name, tensor in separate.items() if tensor is not None}
    trainable = {name: tensor.requires_grad for name, tensor in tensors.items()}
    state = {name: tensor.detach() for name, tensor in tensors.items()}
    for kind in ("weight", "bias"):
        if (stacked := _weight_in_use(attention, f"in_proj_{kind}")) is not None:
            for letter, part in zip("qkv", stacked.detach().chunk(3), strict=True):
                state[f"{letter}_proj.{kind}"], trainable[f"{letter}_proj.{kind}"] = part, stacked.requires_grad

    weight = attention.out_proj.weight
    defaults: dict[str, Any] = {"use_rope": False, "device": f"torch:{weight.device}", "dtype": str(weight.dtype)}
    defaults["dropout"] = attention.dropout
    defaults |= {} if attention.kdim == attention.embed_dim else {"memory_dim": attention.kdim}
    layer = MultiHeadAttention(
        attention.embed_dim, attention.num_heads, bias="q_proj.bias" in state, init="zeros", **(defaults | options)
    )
    layer.load_state_dict(state)
    for name, flag in trainable.items():
        layer.set_requires_grad(flag, name)
    layer.set_training(attention.training)
    return layer


def _weight_in_use(attention: nn.MultiheadAttention, name: str) -> Tensor | None:
    """A pruned weight's attribute is refreshed only by a call, so it is stale after an optimizer step."""
    for hook in attention._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(attention)  # type: ignore[no-any-return,no-untyped-call]
    return getattr(attention, name)  # type: ignore[no-any-return]


def _check_nothing_is_added(attention: nn.MultiheadAttention) -> None:
    """Pruning and parametrizations rename a weight, and its attribute still gives the value in use."""
    names = (name.replace("parametrizations.", "") for name, _ in attention.named_parameters())
    if others := [name for name in names if not name.startswith(_WEIGHTS)]:
        raise ConfigError(f"attention has the parameter {others[0]}, which would be left out; merge any adapter first")
    own_forward = getattr(attention.forward, "__func__", None) not in (
        nn.MultiheadAttention.forward,
        MultiheadAttention.forward,
    )
    hooks = (*attention._forward_pre_hooks.values(), *attention._forward_hooks.values())
    if own_forward or any(hook is not _disable_fast_path and not isinstance(hook, BasePruningMethod) for hook in hooks):
        raise ConfigError(
            f"attention has {'a forward of its own' if own_forward else 'a forward hook'}, which would be left out; "
            "to copy the weights alone, load its state_dict into a plain nn.MultiheadAttention and convert that"
        )
