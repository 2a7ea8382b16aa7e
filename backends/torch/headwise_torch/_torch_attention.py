"""Loads the weights of a `torch.nn.MultiheadAttention`."""

import warnings
from typing import Any

from torch import nn

from headwise import ConfigError, MultiHeadAttention
from headwise_torch._drop_in import MultiheadAttention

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

    `options`, such as `causal`, `device` and `dtype`, go to `MultiHeadAttention`. The device and dtype are by default
    those of `attention`. It is not an `nn.Module`: to train it with torch, pass it to `as_torch_module`.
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
    if attention.dropout and attention.training and "dropout" not in options:
        warnings.warn(
            f"dropout={attention.dropout} is left out, so the layer matches eval() mode; pass dropout= to keep it",
            stacklevel=2,
        )

    out_proj = {"out_proj.weight": attention.out_proj.weight, "out_proj.bias": attention.out_proj.bias}
    tensors = {name: tensor for name, tensor in out_proj.items() if tensor is not None}
    separate = {f"{letter}_proj.weight": getattr(attention, f"{letter}_proj_weight") for letter in "qkv"}
    tensors |= {name: tensor for name, tensor in separate.items() if tensor is not None}
    trainable = {name: tensor.requires_grad for name, tensor in tensors.items()}
    state = {name: tensor.detach() for name, tensor in tensors.items()}
    for kind, stacked in (("weight", attention.in_proj_weight), ("bias", attention.in_proj_bias)):
        if stacked is not None:
            for letter, part in zip("qkv", stacked.detach().chunk(3), strict=True):
                state[f"{letter}_proj.{kind}"], trainable[f"{letter}_proj.{kind}"] = part, stacked.requires_grad

    weight = attention.out_proj.weight
    defaults: dict[str, Any] = {"use_rope": False, "device": f"torch:{weight.device}", "dtype": str(weight.dtype)}
    defaults |= {} if attention.kdim == attention.embed_dim else {"memory_dim": attention.kdim}
    layer = MultiHeadAttention(
        attention.embed_dim, attention.num_heads, bias="q_proj.bias" in state, init="zeros", **(defaults | options)
    )
    layer.load_state_dict(state)
    for name, flag in trainable.items():
        layer.set_requires_grad(flag, name)
    layer.set_training(attention.training)
    return layer


def _check_nothing_is_added(attention: nn.MultiheadAttention) -> None:
    """Pruning and parametrizations rename a weight, and its attribute still gives the value in use."""
    names = (name.replace("parametrizations.", "") for name, _ in attention.named_parameters())
    if others := [name for name in names if not name.startswith(_WEIGHTS)]:
        raise ConfigError(f"attention has the parameter {others[0]}, which would be left out; merge any adapter first")
    own_forward = getattr(attention.forward, "__func__", None) not in (
        nn.MultiheadAttention.forward,
        MultiheadAttention.forward,
    )
    own_hooks = isinstance(attention, MultiheadAttention)  # it has one, which does nothing
    if own_forward or attention._forward_hooks or len(attention._forward_pre_hooks) > own_hooks:
        warnings.warn("attention's own forward and hooks are left out; only its weights are copied", stacklevel=3)
