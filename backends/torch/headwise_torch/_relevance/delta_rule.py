"""The gated delta rule as transformers writes it in torch, with the rule that `headwise.GatedDeltaNet` has.

The rule holds both k's of the erase term and not the written one, so it cannot be stated for the function's parts. The
function is known by its parameters, and the reverse pass checks that it gave what the delta rule gives.
"""

from collections.abc import Sequence
from types import CodeType

import torch
from torch import Tensor

from headwise import UnsupportedRuleError, get_backend
from headwise.backend import DeltaRuleCall
from headwise_torch._relevance.nodes import widened
from headwise_torch._relevance.user_rules import RuleCall

_PARAMETERS = ("query", "key", "value", "g", "beta")
_L2_EPS = 1e-6
_TOLERANCE = 0.05  # of the result's norm: above bfloat16's rounding, and far below another function's difference


def is_delta_rule(code: CodeType) -> bool:
    return code.co_argcount >= len(_PARAMETERS) and code.co_varnames[: len(_PARAMETERS)] == _PARAMETERS


def delta_rule(names: Sequence[str], call: RuleCall, grad: Tensor) -> Sequence[Tensor | None]:
    """q, k and v are (N, L, H, D), beta is (N, L, H), and g is that or has a decay for each of k's channels."""
    given = dict(zip(names, call.args, strict=True))
    q, k, v, log_alpha, beta = (widened(given[name]).transpose(1, 2) for name in _PARAMETERS)
    normalize, groups = given.get("use_qk_l2norm_in_kernel"), v.shape[1] // k.shape[1]
    scales = [(x.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt() if normalize else 1.0 for x in (q, k)]
    scales[0] *= q.shape[3] ** -0.5
    q, k = ((x * scale).repeat_interleave(groups, 1) for x, scale in zip((q, k), scales, strict=True))
    initial = given.get("initial_state")
    state = v.new_zeros(*k.shape[:2], k.shape[3], v.shape[3]) if initial is None else initial.to(v.dtype)
    operands, grad = DeltaRuleCall(q, k, v, log_alpha.to(v.dtype), beta.to(v.dtype), state), grad.to(v.dtype)

    backend, by_channel = get_backend(f"torch:{q.device}"), log_alpha.ndim == 4
    with backend.guard():
        out, final, saved = (*_forward(operands), None) if by_channel else backend.delta_rule(operands, True)
        on_output = _matches(out.transpose(1, 2), call.output)
        if not on_output and not _matches(final, call.output):
            raise UnsupportedRuleError(
                f"{call.function.__name__} has the parameters of the gated delta rule, but not its result. "
                "Give it a rule with headwise_torch.register_rule"
            )
        grads = (grad.transpose(1, 2), torch.zeros_like(final)) if on_output else (torch.zeros_like(out), grad)
        if by_channel:
            d_q, d_k, d_v, d_state = _backward(operands, *grads)
        else:
            d_q, d_k, d_v, _, _, d_state = backend.delta_rule_backward(*grads, operands, saved, True)

    shares = (0, 0, 1, 1) if call.attention == "cplrp" else (0.25, 0.25, 0.5, 0.75) if on_output else (0, 0.5, 0.5, 1)
    d_q, d_k = (torch.unflatten(d, 1, (-1, groups)).sum(2) * scale for d, scale in zip((d_q, d_k), scales, strict=True))
    signals = (d_q.transpose(1, 2), d_k.transpose(1, 2), d_v.transpose(1, 2), d_state)
    found = zip((*_PARAMETERS[:3], "initial_state"), signals, shares, strict=True)
    return [*map({name: signal * share for name, signal, share in found}.get, names)]


def _matches(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and not ours.dist(theirs.to(ours.dtype)) > _TOLERANCE * ours.norm()


def _step(call: DeltaRuleCall, t: int, state: Tensor) -> Tensor:
    k, decayed = call.k[:, :, t, :, None], call.log_alpha[:, :, t, :, None].exp() * state
    updated: Tensor = decayed + k * call.beta[:, :, t, None, None] * (call.v[:, :, t, None] - k.mT @ decayed)
    return updated


def _forward(call: DeltaRuleCall) -> tuple[Tensor, Tensor]:
    """With a decay for each channel, which the backend's kernel does not have."""
    state, out = call.state, torch.empty_like(call.v)
    for t in range(out.shape[2]):
        state = _step(call, t, state)
        out[:, :, t] = (call.q[:, :, t, None] @ state)[:, :, 0]
    return out, state


def _backward(call: DeltaRuleCall, grad: Tensor, d_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With the erase term held, only q's gradient reads a state. So none is stored."""
    state, (d_q, d_k, d_v) = call.state, map(torch.empty_like, (call.q, call.k, call.v))
    for t in range(grad.shape[2]):
        state = _step(call, t, state)
        d_q[:, :, t] = (state @ grad[:, :, t, :, None])[..., 0]
    for t in reversed(range(grad.shape[2])):
        k, beta = call.k[:, :, t, :, None], call.beta[:, :, t, None, None]
        d_state = d_state + call.q[:, :, t, :, None] * grad[:, :, t, None]
        d_value = beta * (k.mT @ d_state)
        d_k[:, :, t], d_v[:, :, t] = (beta * (d_state @ call.v[:, :, t, :, None]))[..., 0], d_value[:, :, 0]
        d_state = call.log_alpha[:, :, t, :, None].exp() * (d_state - k * d_value)
    return d_q, d_k, d_v, d_state
