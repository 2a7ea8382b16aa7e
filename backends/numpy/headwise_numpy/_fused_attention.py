"""Hands large float32 attention to the compiled loops, and the rest to the shared tiles."""

import math
from typing import Any

import numpy as np

from headwise.backend import LEAST_EPSILON, Array, AttentionCall, AttentionSignals, TiledBackend
from headwise_numpy import _buffers, _loops

_JOBS_PER_WORKER = 8  # so that a slow core holds nobody up for long
_MOST_STRIPES = 4  # each stripe has its own sums for k and v


class FusedAttention(TiledBackend):
    attention_options = ("softcap", "sinks", "two_sided", "relative_bias")
    _least_fused_scores = 1 << 20  # below it, a whole model saves less time than compiling takes
    _least_fused_queries = 24  # fewer would leave most lanes idle

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        if not self._fuses(call):
            return super().attention(call, keep)
        loops = _loops.loops("attention")

        batch, heads, query_count, _ = call.q.shape
        # Tokens before heads in memory, so that merging the heads afterwards copies nothing.
        out = _buffers.empty((batch, query_count, heads, call.v.shape[3]), np.float32).swapaxes(1, 2)
        statistics, operands = np.empty((batch, heads, query_count, 2), np.float32), _operands(call, loops.PANEL)

        def work(panels: Array) -> None:
            loops.forward(panels, *operands, out, statistics)

        panels = _panels(call, loops.PANEL).reshape(-1, 3)
        self.run_jobs(work, np.array_split(panels, min(_JOBS_PER_WORKER * self.worker_count(), len(panels)))[::-1])
        return out, statistics

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        if saved is None or not self._fuses(call, want_bias):
            return super().attention_backward(grad, call, out, saved, want_bias)
        return self._fused_reverse(grad, call, out, saved)

    def attention_value_backward(self, grad: Array, call: AttentionCall, out: Array, saved: Any) -> Array:
        if saved is None or not self._fuses(call):
            return super().attention_value_backward(grad, call, out, saved)
        return self._fused_reverse(grad, call, out, saved, only_values=True).v

    def attention_relevance(
        self, relevance: Array, call: AttentionCall, out: Array, saved: Any, epsilon: float, want_bias: bool
    ) -> AttentionSignals:
        if saved is None or not self._fuses(call, want_bias):
            return super().attention_relevance(relevance, call, out, saved, epsilon, want_bias)
        signal = relevance / self.stabilize(2 * out, epsilon)
        r_q, r_k, r_v, _ = signals = self._fused_reverse(signal, call, out, saved, epsilon)
        r_q *= call.q
        r_k *= call.k
        r_v *= call.v
        if call.sinks is not None:
            signals.sinks *= np.where(call.sinks == -np.inf, 0, call.sinks)
        return signals

    def _fuses(self, call: AttentionCall, want_bias: bool = False) -> bool:
        """The signal of a bias is a sum across jobs, which the shared tiles make."""
        seen, query_count = call.visibility, call.q.shape[2]
        return (
            query_count >= self._least_fused_queries
            and math.prod(call.q.shape[:3]) * min(call.k.shape[2], seen.width or math.inf) >= self._least_fused_scores
            and call.q.dtype == np.float32
            and not (want_bias and _is_biased(call))
            and call.positions is None
            and seen.mask is None
        )

    def _fused_reverse(
        self,
        signal: Array,
        call: AttentionCall,
        out: Array,
        statistics: Array,
        epsilon: float | None = None,
        only_values: bool = False,
    ) -> AttentionSignals:
        loops = _loops.loops("attention")

        # A job owns the sums of its key/value heads. Where those do not share out evenly, each is dealt into stripes.
        workers, (batch, kv_heads, key_count, width), value_width = self.worker_count(), call.k.shape, out.shape[3]
        panels = _panels(call, loops.PANEL).reshape(batch * kv_heads, -1, 3)
        stripes = 1 if len(panels) >= 4 * workers else workers // math.gcd(len(panels), workers)
        stripes = min(stripes, _MOST_STRIPES)
        parts = np.array_split(panels, min(_JOBS_PER_WORKER * workers, len(panels)))
        rule = (0.0, 0.0, loops.RATIO if call.modified else loops.SLOPE)
        if epsilon is not None:
            of_product, of_sum = (max(each, LEAST_EPSILON) for each in (epsilon * abs(call.scale) / 2, epsilon))
            rule = (of_product, of_sum * _is_biased(call), loops.RATIO)
        operands = (*_operands(call, loops.PANEL), out, statistics, _aligned(signal), *rule, only_values)
        d_q = _buffers.empty_like(call.q)
        d_k, d_v = (
            [
                _buffers.aligned_zeros(batch * kv_heads * key_count * w).reshape(*call.k.shape[:3], -1)
                for _ in range(stripes)
            ]
            for w in (width + -width % loops.LANES, value_width + -value_width % loops.LANES)
        )

        def work(job: tuple[Array, int]) -> None:
            part, stripe = job
            own = part[:, stripe::stripes].reshape(-1, 3)
            loops.reverse(own, *operands, d_q, d_k[stripe], d_v[stripe])

        self.run_jobs(work, [(part, stripe) for part in parts for stripe in range(stripes)])
        totals = (sum(d_k[1:], d_k[0])[..., :width], sum(d_v[1:], d_v[0])[..., :value_width])
        if call.sinks is None or only_values:
            return AttentionSignals(d_q, *totals)
        peak, inverse = statistics[..., 0], statistics[..., 1]
        with np.errstate(over="ignore"):  # the peak of a query that sees nothing is the lowest float
            sunk = np.exp(call.sinks[:, None] - peak) * inverse * np.einsum("nhld,nhld->nhl", signal, out)
        return AttentionSignals(d_q, *totals, sinks=-np.sum(sunk, axis=(0, 2), where=inverse != 0))


def _is_biased(call: AttentionCall) -> bool:
    return call.bias is not None or call.relative_bias is not None


def _panels(call: AttentionCall, size: int) -> Array:
    """(N, H, panels, 3): the sample, head and first query of each."""
    batch, heads, query_count, _ = call.q.shape
    return np.stack(np.meshgrid(*map(np.arange, (batch, heads)), np.arange(0, query_count, size), indexing="ij"), -1)


def _operands(call: AttentionCall, panel: int) -> tuple[Any, ...]:
    """q, k, v, the scale, each query's first key and the one past its last, the real keys, and the other terms."""
    seen, (batch, _, query_count, _), key_count = call.visibility, call.q.shape, call.k.shape[2]
    own = np.arange(key_count - query_count, key_count)
    bounds = np.zeros((batch, query_count, 2), np.int64)
    if seen.window is not None:
        bounds[..., 0] = np.maximum(own - min(seen.window, key_count) + 1, 0)
    if seen.first_key is not None:
        np.maximum(bounds[..., 0], seen.first_key, out=bounds[..., 0])
    bounds[..., 1] = key_count
    if seen.reach is not None:
        bounds[..., 1] = np.minimum(own + min(seen.reach, query_count) + 1, key_count)
    if seen.last_key is not None:
        np.minimum(bounds[..., 1], seen.last_key + 1, out=bounds[..., 1])
    real = np.broadcast_to(True if seen.key_mask is None else seen.key_mask, (batch, key_count))
    bias, line, sinks = (np.empty((0,) * axes, np.float32) for axes in (4, 2, 1))
    if call.bias is not None:
        bias = np.broadcast_to(_aligned(call.bias), (*call.q.shape[:3], key_count))
    if call.relative_bias is not None:
        line = np.ascontiguousarray(np.pad(call.relative_bias[:, ::-1], ((0, 0), (0, panel))))
    terms = (call.softcap or 0.0, bias, line, sinks if call.sinks is None else _aligned(call.sinks))
    return _aligned(call.q), _packed(call.k), _packed(call.v), call.scale, bounds, real, *terms


def _aligned(x: Array) -> Array:
    return x if x.flags.aligned else x.copy()


def _packed(x: Array) -> Array:
    """With each head's rows next to one another: rows far apart compete for the same few places in the cache."""
    if x[0, 0].flags.c_contiguous:
        return _aligned(x)
    np.copyto(packed := _buffers.empty(x.shape, x.dtype), x)
    return packed
