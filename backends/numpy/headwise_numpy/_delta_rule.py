"""Hands the float32 delta rule to the compiled kernels, and the rest to the shared chunks."""

import math
from typing import Any, NamedTuple

import numpy as np

from headwise.backend import Array, DeltaRuleCall, DeltaRuleSignals
from headwise_numpy import _buffers
from headwise_numpy._base import FLOAT32, NumpyBase, aligned, kernels_for
from headwise_numpy._loader import LOADER

_LEAST_TOKENS = 4  # fewer do not repay transposing the state


class _Saved(NamedTuple):
    starts: Array  # the state before each span


class DeltaRuleKernels(NumpyBase):
    def delta_rule(self, call: DeltaRuleCall, keep: bool) -> tuple[Array, Array, Any]:
        batch, heads, length, width = call.v.shape
        if length < _LEAST_TOKENS or (kernels := kernels_for(*call.sequences, call.state)) is None:
            return super().delta_rule(call, keep)
        out, state = _buffers.empty_heads(call.v.shape), _transposed(call.state, kernels.delta.LANES)
        starts = _buffers.empty(
            (batch, heads, -(-length // kernels.delta.SPAN) * keep, width, call.k.shape[3]), FLOAT32
        )
        kernels.delta.forward(self._pool.board(kernels, length * state.size), *_operands(call), state, starts, out)
        return out, _transposed_back(state, call), _Saved(starts) if keep else None

    def delta_rule_backward(
        self, grad: Array, grad_state: Array, call: DeltaRuleCall, saved: Any, hold_gates: bool
    ) -> DeltaRuleSignals:
        if not isinstance(saved, _Saved):
            return super().delta_rule_backward(grad, grad_state, call, saved, hold_gates)
        kernels, (batch, heads, length, _) = LOADER.kernels(), call.v.shape
        d_state, grad = _transposed(grad_state, kernels.delta.LANES), np.require(grad, FLOAT32, "A")
        d_q, d_k, d_v = (_buffers.empty(operand.shape, FLOAT32) for operand in (call.q, call.k, call.v))
        d_gates, board = np.zeros((batch, heads, 2, length), FLOAT32), self._pool.board(kernels, length * d_state.size)
        kernels.delta.backward(board, *_operands(call), saved.starts, grad, hold_gates, d_state, d_q, d_k, d_v, d_gates)
        d_log_alpha, d_beta = (None, None) if hold_gates else (d_gates[:, :, 0], d_gates[:, :, 1])
        return DeltaRuleSignals(d_q, d_k, d_v, d_log_alpha, d_beta, _transposed_back(d_state, call))


def _operands(call: DeltaRuleCall) -> tuple[Any, ...]:
    return *map(aligned, (call.q, call.k, call.v, np.exp(call.log_alpha), call.beta)), call.scale, call.decay_first


def _transposed(state: Array, lanes: int) -> Array:
    """(N, H, Dv, Dk), with zeros up to whole vectors, and one vector more so that a column spreads over the cache."""
    batch, heads, key_width, width = state.shape
    shape = (batch, heads, width, key_width + -key_width % lanes + lanes)
    transposed = _buffers.aligned_zeros(math.prod(shape)).reshape(shape)
    transposed[..., :key_width] = state.mT
    return transposed


def _transposed_back(transposed: Array, call: DeltaRuleCall) -> Array:
    return np.ascontiguousarray(transposed[..., : call.k.shape[3]].mT)
