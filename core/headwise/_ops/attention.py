"""Scaled dot-product attention."""

from dataclasses import replace

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array, AttentionCall, AttentionSignals, Backend, Visibility


class AttentionOp(Op):
    """Takes q (N, H, Lq, D), k (N, Hkv, Lk, D), v (N, Hkv, Lk, Dv) and a 4-D bias or None."""

    def __init__(self, scale: float, visibility: Visibility) -> None:
        self.scale, self.visibility = scale, visibility

    def forward(self, tape: Tape, q: Array, k: Array, v: Array, bias: Array | None) -> Array:
        self.backend = backend = tape.backend
        if (seen := _seen_keys(backend, self.visibility, q, k)) is not None:
            # A weight of zero does not cancel a NaN, so keys that nobody sees are cleared.
            k, v = backend.xp.where(seen, k, 0.0), backend.xp.where(seen, v, 0.0)
        self.call = AttentionCall(q, k, v, self.scale, self.visibility, bias)
        self.out, self.saved = backend.attention(self.call, tape.recording and not tape.cached)
        return self.out

    def _clear_blind_queries(self) -> None:
        """Keep a NaN in a query that saw no key out of the reverse passes. Had it seen one, its output would be NaN."""
        xp, q = self.backend.xp, self.call.q
        kept = xp.isfinite(q) | xp.any(self.out != 0, axis=-1, keepdims=True)
        self.call = replace(self.call, q=xp.where(kept, q, 0.0))

    def weights(self) -> Array:
        """The softmax weights, (N, H, Lq, Lk), computed now."""
        return self.backend.attention_weights(self.call)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return self._backward(walk, grad)

    def _backward(self, walk: Walk, grad: Array) -> AttentionSignals:
        return walk.backend.attention_backward(grad, self.call, self.out, self.saved, walk.wants[3])

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        if walk.holds_gates:
            return None, None, walk.backend.attention_value_backward(grad, self.call, self.out, self.saved), None
        d_q, d_k, d_v, d_bias = self._backward(walk, grad)  # Eq. 15 halves the signal at each of the two products
        return d_q * 0.25, d_k * 0.25, d_v * 0.5, None if d_bias is None else d_bias * 0.5

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        backend, call = walk.backend, self.call
        if walk.holds_gates:
            signal = backend.attention_value_backward(walk.over(relevance, self.out), call, self.out, self.saved)
            return None, None, backend.widen(call.v) * signal, None
        return backend.attention_relevance(relevance, call, self.out, self.saved, walk.config.epsilon, walk.wants[3])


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
