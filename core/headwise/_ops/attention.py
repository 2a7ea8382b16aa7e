"""Scaled dot-product attention."""

from dataclasses import replace

import numpy as np

from headwise._errors import ShapeError
from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise._transfer import download_constant, upload_constant
from headwise.backend import Array, AttentionCall, AttentionSignals, Backend, Dropout, Visibility
from headwise.backend._coverage import kernels_for


class AttentionOp(Op):
    """Takes q (N, H, Lq, D), k (N, Hkv, Lk, D), v (N, Hkv, Lk, Dv) and a 4-D bias or None.

    Two more inputs may follow: sinks (H,), and a relative bias (H, 2R + 1). Its column `R + d` is added to the score of
    a key that lies d tokens after its query, and the outer columns also serve every greater distance. Keys that
    `visibility.key_mask` hides are not counted.
    """

    def __init__(
        self, scale: float, visibility: Visibility, *, softcap: float | None = None, dropout: Dropout | None = None
    ) -> None:
        self.scale, self.visibility, self.softcap, self.dropout = scale, visibility, softcap, dropout

    def forward(
        self,
        tape: Tape,
        q: Array,
        k: Array,
        v: Array,
        bias: Array | None,
        sinks: Array | None = None,
        relative_bias: Array | None = None,
    ) -> Array:
        self.backend = backend = tape.backend
        if (seen := _seen_keys(backend, self.visibility, q, k)) is not None:
            # A weight of zero does not cancel a NaN, so keys that nobody sees are cleared.
            k, v = backend.xp.where(seen, k, 0.0), backend.xp.where(seen, v, 0.0)
        options = (bias, self.softcap, sinks, self.dropout)
        self.call = AttentionCall(q, k, v, self.scale, self.visibility, *options, precise_output=tape.keeps_everything)
        if relative_bias is not None:
            self._distances = _Distances(backend, self.call, tuple(relative_bias.shape))
            line, positions = self._distances.spread(relative_bias), _positions(backend, self.call)
            self.call = replace(self.call, relative_bias=line, positions=positions)
        self.out, self.saved = kernels_for(backend, self.call).attention(self.call, tape.recording and not tape.cached)
        return self.out

    def _clear_blind_queries(self) -> None:
        """Keep a NaN in a query that saw no key out of the reverse passes. Had it seen one, its output would be NaN."""
        xp, q = self.backend.xp, self.call.q
        kept = xp.isfinite(q) | xp.any(self.out != 0, axis=-1, keepdims=True)
        self.call = replace(self.call, q=xp.where(kept, q, 0.0))

    def weights(self) -> Array:
        """What the values were multiplied by, (N, H, Lq, Lk), computed now."""
        with self.backend.guard():
            return kernels_for(self.backend, self.call).attention_weights(self.call)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return self._backward(walk, grad, self.call)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        if walk.holds_gates:
            return self._by_input(walk, AttentionSignals(None, None, self._value_backward(walk, grad)))
        signals = self._backward(walk, grad, self.call if self.softcap is None else replace(self.call, modified=True))
        shares = (0.25, 0.25, 0.5, 0.5, 0.5, 0.5)  # Eq. 15 halves the signal at each of the two products
        return tuple(None if d is None else d * share for d, share in zip(signals, shares, strict=False))

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        if walk.holds_gates:
            r_v = walk.backend.widen(self.call.v) * self._value_backward(walk, walk.over(relevance, self.out))
            return self._by_input(walk, AttentionSignals(None, None, r_v))
        kernel, epsilon = kernels_for(walk.backend, self.call).attention_relevance, walk.config.epsilon
        return self._by_input(walk, kernel(relevance, self.call, self.out, self.saved, epsilon, _wants_bias(walk)))

    def _backward(self, walk: Walk, grad: Array, call: AttentionCall) -> Signals:
        kernel = kernels_for(walk.backend, call).attention_backward
        return self._by_input(walk, kernel(grad, call, self.out, self.saved, _wants_bias(walk)))

    def _value_backward(self, walk: Walk, grad: Array) -> Array:
        return kernels_for(walk.backend, self.call).attention_value_backward(grad, self.call, self.out, self.saved)

    def _by_input(self, walk: Walk, signals: AttentionSignals) -> Signals:
        sinks = None if self.call.sinks is None else signals.sinks
        line = None if self.call.relative_bias is None else signals.relative_bias
        return (*signals[:4], sinks, None if line is None else self._distances.gather(line))[: max(len(walk.wants), 4)]


def _wants_bias(walk: Walk) -> bool:
    return walk.wants[3] or any(walk.wants[5:])


class _Distances:
    """Between a caller's table of the distances -R to R, and a kernel's of those in the call, 1 - Lk to Lq - 1."""

    def __init__(self, backend: Backend, call: AttentionCall, shape: tuple[int, ...]) -> None:
        (heads, query_count), key_count = call.q.shape[1:3], call.k.shape[2]
        if len(shape) != 2 or shape[0] != heads or shape[1] % 2 == 0:
            raise ShapeError(f"relative_bias must have shape ({heads}, 2R + 1), for the distances -R to R; got {shape}")
        self._backend, self._size, reach = backend, shape[1], shape[1] // 2
        self._columns = np.clip(np.arange(1 - key_count, query_count), -reach, reach) + reach

    def spread(self, table: Array) -> Array:
        return self._backend.xp.take(table, upload_constant(self._backend, self._columns, "int64"), axis=1)

    def gather(self, line: Array) -> Array:
        backend, xp, columns = self._backend, self._backend.xp, self._columns
        first, last, wide = int(columns[0]), int(columns[-1]), backend.widen(line)
        start, stop = int(np.searchsorted(columns, first, "right")), int(np.searchsorted(columns, last))
        before, after = (backend.zeros((line.shape[0], size), wide.dtype) for size in (first, self._size - 1 - last))
        parts = [xp.sum(wide[:, :start], axis=1, keepdims=True)]
        if first < last:
            parts += [wide[:, start:stop], xp.sum(wide[:, stop:], axis=1, keepdims=True)]
        return backend.cast(xp.concat([before, *parts, after], axis=1), line.dtype)


def _positions(backend: Backend, call: AttentionCall) -> Array | None:
    """Each key's count of real keys so far. None if no pad lies between two real keys, as indices then do as well."""
    if call.visibility.key_mask is None:
        return None
    real = download_constant(backend, call.visibility.key_mask)
    runs = real[:, 0] + np.sum(real[:, 1:] > real[:, :-1], axis=1)
    if runs.max() <= 1:
        return None
    if call.q.shape[2] > call.k.shape[2]:
        raise ShapeError("with pads between keys, relative_bias needs the queries to be the last of the keys")
    return upload_constant(backend, np.cumsum(real, axis=1), "int64")


def _seen_keys(backend: Backend, visibility: Visibility, q: Array, k: Array) -> Array | None:
    """Broadcasts to (N, Hkv, Lk, 1): false for the keys that the mask or the window hides from every query."""
    xp, seen = backend.xp, None
    query_count, (kv_heads, key_count) = q.shape[2], k.shape[1:3]
    if (mask := visibility.mask) is not None:
        groups = 1 if mask.shape[1] == 1 else kv_heads
        by_head = xp.any(mask, axis=2)
        seen = xp.any(xp.reshape(by_head, (mask.shape[0], groups, -1, mask.shape[3])), axis=2)[..., None]
    if first := visibility.key_range(range(query_count), query_count, key_count).start:
        recent = (backend.arange(0, key_count) >= first)[:, None]
        seen = recent if seen is None else seen & recent
    return seen
