"""Hands a large float32 delta rule to the compiled loops, and the rest to the shared chunks."""

import math
from typing import Any

import numpy as np

from headwise.backend import Array, DeltaRuleCall, DeltaRuleSignals, TiledBackend
from headwise_numpy import _buffers
from headwise_numpy._loops import MOST_LANES, loops

_Head = tuple[int, ...]  # a sample, and a head


class FusedDeltaRule(TiledBackend):
    _least_fused_updates = 1 << 24  # of one element of the state by one token; fewer are not worth compiling for
    _least_fused_tokens = 32  # fewer do not repay turning the state

    def delta_rule(self, call: DeltaRuleCall, keep: bool) -> tuple[Array, Array, Any]:
        if not self._fuses_delta(call):
            return super().delta_rule(call, keep)
        delta, (batch, heads, length, width) = loops("delta"), call.v.shape
        # Tokens before heads in memory, so that merging the heads afterwards copies nothing.
        out = _buffers.empty((batch, length, heads, width), np.float32).swapaxes(1, 2)
        state, sequences = _turned(call.state), _sequences(call)
        starts = _buffers.empty((batch, heads, -(-length // delta.SPAN) * keep, width, call.k.shape[3]), np.float32)

        def work(head: _Head) -> None:
            own = (sequence[head] for sequence in sequences)
            delta.forward(*own, call.scale, call.decay_first, state[head], starts[head], out[head])

        self.run_jobs(work, list(np.ndindex(batch, heads)))
        return out, _turned_back(state, call), starts if keep else None

    def delta_rule_backward(
        self, grad: Array, grad_state: Array, call: DeltaRuleCall, saved: Any, hold_gates: bool
    ) -> DeltaRuleSignals:
        if not self._fuses_delta(call):
            return super().delta_rule_backward(grad, grad_state, call, saved, hold_gates)
        delta, (batch, heads, length, _) = loops("delta"), call.v.shape
        d_state, sequences, grad = _turned(grad_state), _sequences(call), np.require(grad, np.float32, "A")
        signals = [_buffers.empty(operand.shape, np.float32) for operand in (call.q, call.k, call.v)]
        d_gates = np.zeros((batch, heads, 2, length), np.float32)

        def work(head: _Head) -> None:
            own = (*(sequence[head] for sequence in sequences), call.scale, call.decay_first, saved[head], grad[head])
            delta.reverse(*own, hold_gates, *(signal[head] for signal in (d_state, *signals, d_gates)))

        self.run_jobs(work, list(np.ndindex(batch, heads)))
        d_q, d_k, d_v = signals
        d_log_alpha, d_beta = (None, None) if hold_gates else (d_gates[:, :, 0], d_gates[:, :, 1])
        return DeltaRuleSignals(d_q, d_k, d_v, d_log_alpha, d_beta, _turned_back(d_state, call))

    def _fuses_delta(self, call: DeltaRuleCall) -> bool:
        length = call.k.shape[2]
        return (
            length >= self._least_fused_tokens
            and length * math.prod(call.state.shape) >= self._least_fused_updates
            and all(operand.dtype == np.float32 for operand in (*call.sequences, call.state))
        )


def _sequences(call: DeltaRuleCall) -> list[Array]:
    return [np.require(a, requirements="A") for a in (call.q, call.k, call.v, np.exp(call.log_alpha), call.beta)]


def _turned(state: Array) -> Array:
    """(N, H, Dv, Dk), with zeros up to whole vectors, and some more so that a column spreads over the cache."""
    batch, heads, key_width, width = state.shape
    shape = (batch, heads, width, key_width + -key_width % MOST_LANES + MOST_LANES)
    turned = _buffers.aligned_zeros(math.prod(shape)).reshape(shape)
    turned[..., :key_width] = state.mT
    return turned


def _turned_back(turned: Array, call: DeltaRuleCall) -> Array:
    return np.ascontiguousarray(turned[..., : call.k.shape[3]].mT)
