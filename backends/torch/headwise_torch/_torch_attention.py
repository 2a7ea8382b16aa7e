"""Loads the weights of a `torch.nn.MultiheadAttention`."""

import warnings
from typing import Any

from torch import nn

from headwise import ConfigError, MultiHeadAttention


def from_torch_attention(attention: nn.MultiheadAttention, **options: Any) -> MultiHeadAttention:
    """A layer that computes `attention(x, x, x)[0]`, batch first, with a copy of the weights.

    `options`, such as `causal`, `device` and `dtype`, go to `MultiHeadAttention`. The device and dtype are by default
    those of `attention`.
    """
    if not isinstance(attention, nn.MultiheadAttention):
        raise ConfigError(f"attention must be a torch.nn.MultiheadAttention, got a {type(attention).__name__}")
    unsupported = {
        "kdim or vdim": attention.in_proj_weight is None,
        "add_bias_kv": attention.bias_k is not None,
        "add_zero_attn": attention.add_zero_attn,
    }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise ConfigError(f"attention was built with {' and '.join(used)}, which MultiHeadAttention does not have")
    if attention.dropout and attention.training:
        warnings.warn(f"dropout={attention.dropout} is left out, so the layer matches eval() mode", stacklevel=2)

    tensors = {f"out_proj.{kind}": tensor for kind, tensor in attention.out_proj.named_parameters()}
    trainable = {name: tensor.requires_grad for name, tensor in tensors.items()}
    state = {name: tensor.detach() for name, tensor in tensors.items()}
    for kind, stacked in (("weight", attention.in_proj_weight), ("bias", attention.in_proj_bias)):
        if stacked is not None:
            for letter, part in zip("qkv", stacked.detach().chunk(3), strict=True):
                state[f"{letter}_proj.{kind}"], trainable[f"{letter}_proj.{kind}"] = part, stacked.requires_grad

    weight = attention.in_proj_weight
    defaults: dict[str, Any] = {"use_rope": False, "device": f"torch:{weight.device}", "dtype": str(weight.dtype)}
    layer = MultiHeadAttention(
        attention.embed_dim, attention.num_heads, bias="q_proj.bias" in state, init="zeros", **(defaults | options)
    )
    layer.load_state_dict(state)
    for name, flag in trainable.items():
        layer.set_requires_grad(flag, name)
    layer.set_training(attention.training)
    return layer
