"""Hands float32 attention to the compiled kernels, and the rest to the shared tiles."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from headwise._internal.kernels import LEAST_EPSILON
from headwise.backend import Array, AttentionCall, AttentionSignals
from headwise_numpy import _buffers
from headwise_numpy._base import FLOAT32, NOTHING, NumpyBase, aligned, kernels_for, packed
from headwise_numpy._loader import LOADER

_MOST_STRIPES = 4  # each stripe has its own sums for k and v
# Few queries leave most of a kernel's lanes idle. With many keys, that costs more than the Python of the tiles does.
_FEW_QUERIES, _MANY_KEYS = 8, 1024
_MOST_SCATTERED_KEYS = 96
_ALL_REAL, _NO_BIAS, _NO_LINE = np.empty((1, 0), bool), np.empty((0,) * 4, FLOAT32), np.empty((0, 0), FLOAT32)


class AttentionKernels(NumpyBase):
    attention_options = ("softcap", "sinks", "two_sided", "relative_bias")

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        q, k, v = call.q, call.k, call.v
        (batch, heads, query_count, _), key_count = q.shape, k.shape[2]
        is_sparse = query_count < _FEW_QUERIES and key_count > _MANY_KEYS
        fits = call.positions is None and call.visibility.mask is None and q.size and v.size and not is_sparse
        if not fits or (kernels := kernels_for(q, k, v, *_terms(call))) is None:
            return super().attention(call, keep)
        out = _buffers.empty_heads((batch, heads, query_count, v.shape[3]))
        board = self._pool.board(kernels, q.size * key_count)
        if query_count == 1 and not keep and call.is_decoding_step:
            kernels.single_token.attention(board, packed(q), _by_head(k), _by_head(v), call.scale, out)
            return out, None
        statistics = np.empty((batch, heads, query_count, 2), FLOAT32)
        kernels.attention.forward(board, *_operands(call, kernels.attention.PANEL), out, statistics)
        return out, statistics

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        if not _is_compiled(grad, call, saved, want_bias):
            return super().attention_backward(grad, call, out, saved, want_bias)
        return self._compiled_backward(grad, call, out, saved)

    def attention_value_backward(self, grad: Array, call: AttentionCall, out: Array, saved: Any) -> Array:
        if not _is_compiled(grad, call, saved, False):
            return super().attention_value_backward(grad, call, out, saved)
        return self._compiled_backward(grad, call, out, saved, only_values=True).v

    def attention_relevance(
        self, relevance: Array, call: AttentionCall, out: Array, saved: Any, epsilon: float, want_bias: bool
    ) -> AttentionSignals:
        if not _is_compiled(relevance, call, saved, want_bias):
            return super().attention_relevance(relevance, call, out, saved, epsilon, want_bias)
        signals = self._compiled_backward(relevance / self.stabilize(2 * out, epsilon), call, out, saved, epsilon)
        for signal, operand in ((signals.q, call.q), (signals.k, call.k), (signals.v, call.v)):
            signal *= operand
        if call.sinks is None:
            return signals
        return signals._replace(sinks=signals.sinks * np.where(call.sinks == -np.inf, 0, call.sinks))

    def _compiled_backward(
        self,
        signal: Array,
        call: AttentionCall,
        out: Array,
        statistics: Array,
        epsilon: float | None = None,
        only_values: bool = False,
    ) -> AttentionSignals:
        kernels, q, k, v = LOADER.kernels(), call.q, call.k, call.v
        board, attention = self._pool.board(kernels, q.size * k.shape[2]), kernels.attention
        # A thread owns the sums of a key/value head. Where those do not share out evenly, each is dealt into stripes.
        owners, threads = k.shape[0] * k.shape[1], self._pool.latest_count
        stripes = 1 if owners >= 4 * threads else min(threads // math.gcd(owners, threads), _MOST_STRIPES)
        rule = (0.0, 0.0, attention.RATIO if call.modified else attention.SLOPE)
        if epsilon is not None:
            of_scores, of_sum = (max(each, LEAST_EPSILON) for each in (epsilon * abs(call.scale) / 2, epsilon))
            rule = (of_scores, of_sum * _is_biased(call), attention.RATIO)
        d_q, d_k, d_v = _buffers.empty_heads(q.shape), _buffers.empty_heads(k.shape), _buffers.empty_heads(v.shape)
        given = (*_operands(call, attention.PANEL), aligned(out), statistics, aligned(signal), *rule, only_values)
        attention.backward(board, *given, stripes, np.zeros(owners, np.int64), d_q, d_k, d_v)
        if call.sinks is None or only_values:
            return AttentionSignals(d_q, d_k, d_v)
        peak, inverse = statistics[..., 0], statistics[..., 1]
        with np.errstate(over="ignore"):  # the peak of a query that sees nothing is the lowest float
            sunk = np.exp(call.sinks[:, None] - peak) * inverse * np.einsum("nhld,nhld->nhl", signal, out)
        return AttentionSignals(d_q, d_k, d_v, sinks=-np.sum(sunk, axis=(0, 2), where=inverse != 0))


def _terms(call: AttentionCall) -> list[Array]:
    return [term for term in (call.bias, call.relative_bias, call.sinks) if term is not None]


def _is_biased(call: AttentionCall) -> bool:
    return call.bias is not None or call.relative_bias is not None


def _is_compiled(signal: Array, call: AttentionCall, saved: Any, want_bias: bool) -> bool:
    """Whether a reverse pass is. The signal of a bias is a sum across threads, which the shared tiles make."""
    return saved is not None and signal.dtype == FLOAT32 and not (want_bias and _is_biased(call))


@lru_cache(8)  # every layer of a pass asks for the same
def _band(query_count: int, key_count: int, window: int | None, reach: int | None) -> Array:
    """(1, Lq, 2): each query's first key, and the one past its last."""
    own, bounds = np.arange(key_count - query_count, key_count), np.zeros((1, query_count, 2), np.int64)
    if window is not None:
        bounds[..., 0] = np.maximum(own - min(window, key_count) + 1, 0)
    bounds[..., 1] = key_count if reach is None else np.minimum(own + min(reach, query_count) + 1, key_count)
    return bounds


def _operands(call: AttentionCall, panel: int) -> tuple[Any, ...]:
    """q, k, v, the scale, the keys that each query sees, the real keys, and the other terms."""
    seen, q, k, v = call.visibility, call.q, call.k, call.v
    bounds, bias, line = _band(q.shape[2], k.shape[2], seen.window, seen.reach), _NO_BIAS, _NO_LINE
    if seen.first_key is not None or seen.last_key is not None:
        bounds = np.repeat(bounds, len(q), axis=0)
        if seen.first_key is not None:
            np.maximum(bounds[..., 0], seen.first_key, out=bounds[..., 0])
        if seen.last_key is not None:
            np.minimum(bounds[..., 1], seen.last_key + 1, out=bounds[..., 1])
    if call.bias is not None:
        bias = np.broadcast_to(aligned(call.bias), (*q.shape[:3], k.shape[2]))
    if call.relative_bias is not None:
        line = np.zeros((q.shape[1], call.relative_bias.shape[1] + panel), FLOAT32)
        line[:, :-panel] = call.relative_bias[:, ::-1]
    # Rows that are far apart compete for the same few places in the cache.
    k, v = (_by_head(k), _by_head(v)) if k.shape[2] > _MOST_SCATTERED_KEYS else (aligned(k), aligned(v))
    real, sinks = _ALL_REAL if seen.key_mask is None else seen.key_mask, NOTHING if call.sinks is None else call.sinks
    return aligned(q), k, v, call.scale, bounds, real, call.softcap or 0.0, bias, line, aligned(sinks)


def _by_head(x: Array) -> Array:
    """With each head's rows next to one another."""
    if x[0, 0].flags.c_contiguous:
        return aligned(x)
    np.copyto(together := _buffers.empty(x.shape, x.dtype), x)
    return together
