"""Attention in tiles, for array libraries that work in place.

A tile is a run of queries against every key that one of them can see. It holds whole softmax rows, so nothing needs
rescaling or saving between passes, and memory is linear in length. Keys that `causal` or a window hide from a whole
tile are never touched.
"""

import math
from collections.abc import Iterator
from typing import Any

from headwise.backend._arrays import LEAST_EPSILON
from headwise.backend._formulas.scores import cap_factor, dropout_factor, relative_sums, relative_tile, times_operand
from headwise.backend._in_place import InPlaceBackend
from headwise.backend._types import Array, AttentionCall, AttentionSignals, select

_MOST_STRIPES = 4  # each stripe has its own sums for k and v


class TiledAttention(InPlaceBackend):
    attention_options = InPlaceBackend.attention_options
    tile_rows: int = 128
    tile_scores: int = 1 << 19

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        if call.is_decoding_step and math.prod(call.q.shape[:2]) * call.k.shape[2] <= self.tile_scores:
            return self._decoding_step(call), None
        batch, heads, query_count, _ = call.q.shape
        # Tokens before heads in memory, so that merging the heads afterwards copies nothing.
        out = self.xp.permute_dims(self.zeros((batch, query_count, heads, call.v.shape[3]), call.q.dtype), (0, 2, 1, 3))

        def work(job: _Job) -> None:
            for tile in job.tiles():
                out[job.samples, job.heads, tile.row_slice] = tile.output()

        self.run_jobs(work, self._plan(call))
        return out, None

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        return self._reverse(self.widen(grad), call, out, want_bias, None).cast(self, grad.dtype)

    def attention_value_backward(self, grad: Array, call: AttentionCall, out: Array, saved: Any) -> Array:
        wide, jobs = self.widen(grad), self._plan(call)
        d_v = self._stripe_sums(jobs, call.v, wide.dtype)

        def work(job: _Job) -> None:
            for tile in job.tiles():
                upstream = tile.upstream(wide[job.samples, job.heads])
                d_v[job.stripe][job.samples, job.kv_heads, tile.key_slice] += tile.dropped(tile.weights).mT @ upstream

        self.run_jobs(work, jobs)
        return self.cast(sum(d_v[1:], d_v[0]), grad.dtype)

    def attention_relevance(
        self, relevance: Array, call: AttentionCall, out: Array, saved: Any, epsilon: float, want_bias: bool
    ) -> AttentionSignals:
        signal = relevance / self.stabilize(2 * self.widen(out), epsilon)
        r_q, r_k, r_v, d_bias, d_sinks, d_relative = signals = self._reverse(signal, call, out, want_bias, epsilon)
        r_q *= call.q
        r_k *= call.k
        r_v *= call.v
        return signals._replace(
            bias=times_operand(self, d_bias, call.bias),
            sinks=times_operand(self, d_sinks, call.sinks),
            relative_bias=times_operand(self, d_relative, call.relative_bias),
        )

    def _decoding_step(self, call: AttentionCall) -> Array:
        """One tile that hides nothing. Planning it as a job would cost more than its arithmetic."""
        xp, q, k = self.xp, call.q, self.widen(call.k)
        scores = (xp.reshape(self.widen(q), (*k.shape[:2], -1, q.shape[3])) * call.scale) @ k.mT
        scores -= xp.max(scores, axis=-1, keepdims=True)
        xp.exp(scores, out=scores)
        out = scores @ self.widen(call.v)
        out /= xp.sum(scores, axis=-1, keepdims=True)
        return self.cast(xp.reshape(out, (*q.shape[:3], -1)), q.dtype)

    def _reverse(
        self, signal: Array, call: AttentionCall, out: Array, want_bias: bool, epsilon: float | None
    ) -> AttentionSignals:
        """The backward pass. With `epsilon`, each score's gradient takes the extra factor of the exact rule."""
        xp, jobs = self.xp, self._plan(call)
        d_q = xp.zeros_like(call.q, dtype=signal.dtype)
        d_k, d_v = self._stripe_sums(jobs, call.k, signal.dtype), self._stripe_sums(jobs, call.v, signal.dtype)
        d_bias, d_relative = (
            self.zeros(bias.shape, signal.dtype) if want_bias and bias is not None else None
            for bias in (call.bias, call.relative_bias)
        )
        d_sunk = None if call.sinks is None else self.zeros((*call.q.shape[:3], 1), signal.dtype)

        def work(job: _Job) -> None:
            for tile in job.tiles(True, epsilon):
                keys = (job.samples, job.kv_heads, tile.key_slice)
                upstream = tile.upstream(signal[job.samples, job.heads])
                d_v[job.stripe][keys] += tile.dropped(tile.weights).mT @ upstream
                d_scores = tile.dropped(upstream @ tile.v.mT)
                along = xp.sum(upstream * tile.rows_of(out[job.samples, job.heads]), axis=-1, keepdims=True)
                d_scores -= along
                d_scores *= tile.weights
                if d_sunk is not None:
                    d_sunk[job.samples, job.heads, tile.row_slice] = tile.by_head(-along * tile.sunk)
                if tile.sum_factor is not None:
                    d_scores *= tile.sum_factor
                if (target := select(d_bias, job.samples, job.heads, tile.row_slice, tile.key_slice)) is not None:
                    target += self.sum_to(tile.by_head(d_scores), target.shape)
                if d_relative is not None:
                    columns, sums = relative_sums(self, job.call, tile.by_head(d_scores), tile.rows, tile.keys)
                    d_relative[job.heads, columns] += sums
                for factor in tile.matmul_factors:
                    d_scores *= factor
                d_q[job.samples, job.heads, tile.row_slice] = tile.by_head(d_scores @ tile.k) * call.scale
                d_k[job.stripe][keys] += d_scores.mT @ tile.q

        if d_bias is None and d_relative is None:
            self.run_jobs(work, jobs)
        else:  # jobs overlap wherever a bias is shared
            InPlaceBackend.run_jobs(self, work, jobs)
        d_sinks = None if d_sunk is None else xp.sum(d_sunk, axis=(0, 2, 3))
        totals = (sum(d_k[1:], d_k[0]), sum(d_v[1:], d_v[0]))
        return AttentionSignals(d_q, *totals, d_bias, sinks=d_sinks, relative_bias=d_relative)

    def _stripe_sums(self, jobs: "list[_Job]", like: Array, dtype: Any) -> list[Array]:
        return [self.zeros(like.shape, dtype) for _ in range(jobs[-1].stripe + 1)]

    def _plan(self, call: AttentionCall) -> "list[_Job]":
        batch, heads, query_count, _ = call.q.shape
        kv_heads, key_count = call.k.shape[1:3]
        group, window = heads // kv_heads, call.visibility.width
        # A tile computes `window + rows` keys for each query, so a short window wants few rows.
        most = self.tile_rows if window is None else min(self.tile_rows, max(window // 4, self.tile_rows // 2))
        span = key_count if window is None else min(key_count, window + most)
        rows = min(query_count, most, max(self.tile_scores // (group * span), most // group, 16) // 16 * 16)
        together = max(self.tile_scores // (group * rows * span), 1)
        head_step, sample_step = min(together, kv_heads), max(together // kv_heads, 1)
        parts = [
            (slice(n, min(n + sample_step, batch)), slice(h, min(h + head_step, kv_heads)))
            for n in range(0, batch, sample_step)
            for h in range(0, kv_heads, head_step)
        ]
        # Where the parts do not share out evenly among the workers, each is dealt into stripes of alternate tiles.
        workers, starts = self.worker_count(), range(0, query_count, rows)
        stripes = 1 if len(parts) >= 4 * workers else workers // math.gcd(len(parts), workers)
        stripes = min(stripes, len(starts), _MOST_STRIPES)
        return [_Job(self, call, *part, s, starts[s::stripes], rows) for part in parts for s in range(stripes)]


class _Job:
    """Some tiles of some samples and heads."""

    def __init__(
        self,
        backend: TiledAttention,
        call: AttentionCall,
        samples: slice,
        kv_heads: slice,
        stripe: int,
        starts: range,
        rows: int,
    ) -> None:
        self.backend, self.call = backend, call.part(samples, kv_heads)
        self.samples, self.kv_heads, self.heads = samples, kv_heads, call.query_heads(kv_heads)
        self.stripe, self.starts, self.rows = stripe, starts, rows
        self._edges: dict[tuple[int, int, int], Array | None] = {}

    def hidden(self, rows: range, keys: range) -> Array | None:
        """True where `rows` do not see `keys`, or None if they see them all."""
        visibility, shift = self.call.visibility, self.call.k.shape[2] - self.call.q.shape[2]
        geometry = (len(rows), len(keys), keys.start - rows.start)
        if not visibility.is_banded or geometry not in self._edges:
            visible = visibility.tile(self.backend, rows, keys, shift)
            hidden = None if visible is None else ~visible
            if not visibility.is_banded:
                return hidden
            self._edges[geometry] = hidden  # a band looks the same all along the diagonal
        return self._edges[geometry]

    def tiles(self, reverse: bool = False, epsilon: float | None = None) -> "Iterator[_Tile]":
        backend, call = self.backend, self.call
        query_count, key_count = call.q.shape[2], call.k.shape[2]
        k, v = backend.widen(call.k), backend.widen(call.v)
        for start in self.starts:
            rows = range(start, min(start + self.rows, query_count))
            if keys := call.visibility.key_range(rows, query_count, key_count):
                yield _Tile(self, k, v, rows, keys, reverse, epsilon)


class _Tile:
    """The softmax of one tile. Query heads that share keys are stacked as rows: arrays are (N, Hkv, group * rows, *).

    `weights` are left unnormalised: dividing the thin arrays on either side by `total` is cheaper. So is `sunk`,
    the weight of the sinks. For a `reverse` pass, the scores' signal takes `sum_factor` to reach the terms of the
    biased score, and then `matmul_factors` to reach q and k.
    """

    def __init__(
        self,
        job: _Job,
        k: Array,
        v: Array,
        rows: range,
        keys: range,
        reverse: bool,
        epsilon: float | None,
    ) -> None:
        self.backend, self.call = backend, call = job.backend, job.call
        xp, self.rows, self.keys = backend.xp, rows, keys
        self.row_slice, self.key_slice = slice(rows.start, rows.stop), slice(keys.start, keys.stop)
        self.q, self.k, self.v = self.rows_of(call.q) * call.scale, k[:, :, self.key_slice], v[:, :, self.key_slice]
        scores = self.q @ self.k.mT
        # A matmul may follow its operands' memory order, and masks are written through reshaped views.
        scores = xp.reshape(xp.reshape(scores, (-1,)), scores.shape)
        self.matmul_factors, self.sum_factor = [], None
        if epsilon is not None:  # s / (2s + eps sign(s)), for the raw score s
            self.matmul_factors.append(self._damping(scores, epsilon * abs(call.scale) / 2))
            self.matmul_factors[0] *= 0.5
        if call.softcap is not None:
            scores /= call.softcap
            tanh = xp.tanh(scores)
            if reverse:
                self.matmul_factors.append(cap_factor(backend, scores, tanh, call.modified or epsilon is not None))
            scores[...] = tanh
            scores *= call.softcap
        by_head = self.by_head(scores)
        if call.bias is not None:
            by_head += select(call.bias, slice(None), slice(None), self.row_slice, self.key_slice)
        if call.relative_bias is not None:
            by_head += relative_tile(backend, call, rows, keys)
        if epsilon is not None and (call.bias is not None or call.relative_bias is not None):  # x / stab(x)
            self.sum_factor = self._damping(xp.where(scores == -math.inf, 0.0, scores), epsilon)
        self._hide(job, by_head, rows, keys)
        self._softmax(scores)
        self._dropout = dropout_factor(backend, call, rows, keys, scores.dtype)

    def _softmax(self, scores: Array) -> None:
        backend, xp = self.backend, self.backend.xp
        peak = xp.max(scores, axis=-1, keepdims=True)
        self.blind = peak == -math.inf
        backend.fill_where(peak, self.blind, 0.0)
        if self.call.sinks is not None:
            sinks = xp.broadcast_to(backend.widen(self.call.sinks)[:, None, None], self.by_head(peak).shape)
            sinks = xp.reshape(sinks, peak.shape)
            peak = xp.maximum(peak, sinks)
            self.sunk = xp.exp(sinks - peak)
        scores -= peak
        self.weights = xp.exp(scores, out=scores)
        ones = xp.ones((len(self.keys), 1), dtype=scores.dtype, device=backend.device)
        self.total = self.weights @ ones  # beats `sum`
        if self.call.sinks is not None:
            self.total += self.sunk
        backend.fill_where(self.total, self.blind, 1.0)

    def output(self) -> Array:
        return self.by_head(self._normalised(self.dropped(self.weights) @ self.v))

    def dropped(self, x: Array) -> Array:
        return x if self._dropout is None else x * self.backend.xp.reshape(self._dropout, x.shape)

    def upstream(self, signal: Array) -> Array:
        return self._normalised(self.rows_of(signal))

    def rows_of(self, x: Array) -> Array:
        stacked = (x.shape[0], self.call.k.shape[1], -1, x.shape[3])
        return self.backend.xp.reshape(self.backend.widen(x[:, :, self.row_slice]), stacked)

    def by_head(self, x: Array) -> Array:
        return self.backend.xp.reshape(x, (*self.call.q.shape[:2], -1, x.shape[3]))

    def _normalised(self, x: Array) -> Array:
        x = x / self.total
        self.backend.fill_where(x, self.blind, 0.0)
        return x

    def _damping(self, x: Array, epsilon: float) -> Array:
        size = self.backend.xp.abs(x)
        size /= size + max(epsilon, LEAST_EPSILON)
        return size

    def _hide(self, job: _Job, scores: Array, rows: range, keys: range) -> None:
        edges = [keys]
        if self.call.visibility.is_banded and len(keys) > 2 * len(rows):  # a band hides keys only near its two ends
            edges = [keys[: len(rows)], keys[-len(rows) :]]
        for edge in edges:
            if (hidden := job.hidden(rows, edge)) is not None:
                self.backend.fill_where(
                    scores[..., edge.start - keys.start : edge.stop - keys.start], hidden, -math.inf
                )
