"""Dense attention: forward, backward and AttnLRP relevance, with the whole score matrix in memory."""

import math

from headwise.backend._arrays import ArrayLibrary
from headwise.backend._types import Array, AttentionCall, AttentionSignals


def softmax(backend: ArrayLibrary, x: Array) -> Array:
    """Softmax over the last axis. A row of nothing but -inf gives zeros."""
    xp = backend.xp
    peak = xp.max(x, axis=-1, keepdims=True)
    shifted = xp.exp(x - xp.where(peak == -math.inf, 0.0, peak))
    total = xp.sum(shifted, axis=-1, keepdims=True)
    return shifted / xp.where(total == 0, 1.0, total)


def softmax_backward(backend: ArrayLibrary, grad: Array, s: Array) -> Array:
    return s * (grad - backend.xp.sum(grad * s, axis=-1, keepdims=True))


def softmax_relevance(backend: ArrayLibrary, relevance: Array, x: Array, s: Array) -> Array:
    """Eq. 13: `x * (R - s * sum(R))`, and 0 at masked scores."""
    xp = backend.xp
    return xp.where(x == -math.inf, 0.0, x) * (relevance - s * xp.sum(relevance, axis=-1, keepdims=True))


class DenseAttention:
    """The intermediate values of one call, in float32 or better, with keys and values repeated for each query head."""

    def __init__(self, backend: ArrayLibrary, call: AttentionCall) -> None:
        xp = backend.xp
        self.backend, self.call = backend, call
        self.q, self.k, self.v = backend.widen(call.q), self._per_query_head(call.k), self._per_query_head(call.v)
        query_count, key_count = call.q.shape[2], call.k.shape[2]
        self.raw = self.q @ self.k.mT
        scores = self.raw * call.scale
        if call.bias is not None:
            scores = scores + backend.widen(call.bias)
        visible = call.visibility.tile(backend, range(query_count), range(key_count), key_count - query_count)
        self.scores = scores if visible is None else xp.where(visible, scores, -math.inf)
        self.weights = softmax(backend, self.scores)

    def output(self) -> Array:
        return self.backend.cast(self._seeing_rows(self.weights @ self.v), self.call.q.dtype)

    def value_backward(self, grad: Array) -> Array:
        wide = self._seeing_rows(self.backend.widen(grad))
        return self.backend.cast(self._per_kv_head(self.weights.mT @ wide), grad.dtype)

    def backward(self, grad: Array, want_bias: bool) -> AttentionSignals:
        backend, wide = self.backend, self._seeing_rows(self.backend.widen(grad))
        d_scores = softmax_backward(backend, wide @ self.v.mT, self.weights)
        d_raw = d_scores * self.call.scale
        d_q, d_k = (
            backend.cast(d_raw @ self.k, grad.dtype),
            backend.cast(self._per_kv_head(d_raw.mT @ self.q), grad.dtype),
        )
        d_bias = None
        if want_bias and self.call.bias is not None:
            d_bias = backend.cast(backend.sum_to(d_scores, self.call.bias.shape), grad.dtype)
        return AttentionSignals(d_q, d_k, self.value_backward(grad), d_bias)

    def relevance(self, relevance: Array, out: Array, epsilon: float, want_bias: bool) -> AttentionSignals:
        backend, xp, call = self.backend, self.backend.xp, self.call
        r_weights, r_v = self._product_rule(self._seeing_rows(relevance), self.weights, self.v, out, epsilon)
        r_scores = softmax_relevance(backend, r_weights, self.scores, self.weights)
        r_bias = None
        if call.bias is not None:  # the epsilon rule on `scaled + bias`
            share = r_scores / backend.stabilize(self.scores, epsilon)
            r_scores = self.raw * call.scale * share
            if want_bias:
                r_bias = backend.sum_to(share, call.bias.shape) * xp.where(call.bias == -math.inf, 0.0, call.bias)
        r_q, r_k = self._product_rule(r_scores, self.q, self.k.mT, self.raw, epsilon)
        return AttentionSignals(r_q, self._per_kv_head(r_k.mT), self._per_kv_head(r_v), r_bias)

    def _product_rule(self, relevance: Array, a: Array, b: Array, out: Array, epsilon: float) -> tuple[Array, Array]:
        """Eq. 15 for `out = a b`."""
        signal = relevance / self.backend.stabilize(2 * self.backend.widen(out), epsilon)
        return a * (signal @ b.mT), b * (a.mT @ signal)

    def _seeing_rows(self, rows: Array) -> Array:
        """`rows`, with zeros for the queries that see no key."""
        xp = self.backend.xp
        return xp.where(xp.all(self.weights == 0, axis=-1, keepdims=True), 0.0, rows)

    def _per_query_head(self, x: Array) -> Array:
        group = self.call.q.shape[1] // x.shape[1]
        return self.backend.widen(x if group == 1 else self.backend.xp.repeat(x, group, axis=1))

    def _per_kv_head(self, x: Array) -> Array:
        xp = self.backend.xp
        return xp.sum(xp.reshape(x, (x.shape[0], self.call.k.shape[1], -1, *x.shape[2:])), axis=2)
