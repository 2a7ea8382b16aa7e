"""Dense attention: forward, backward and AttnLRP relevance, with the whole score matrix in memory."""

import math

from headwise.backend._arrays import ArrayLibrary
from headwise.backend._formulas.scores import cap_factor, dropout_factor, relative_sums, relative_tile, times_operand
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
        self.rows, self.keys = rows, keys = range(call.q.shape[2]), range(call.k.shape[2])
        self.raw = self.q @ self.k.mT
        scores = self.raw * call.scale
        self.capped = scores = scores if call.softcap is None else call.softcap * xp.tanh(scores / call.softcap)
        if call.bias is not None:
            scores = scores + backend.widen(call.bias)
        if call.relative_bias is not None:
            scores = scores + relative_tile(backend, call, rows, keys)
        visible = call.visibility.tile(backend, rows, keys, len(keys) - len(rows))
        self.scores = scores if visible is None else xp.where(visible, scores, -math.inf)
        if call.sinks is None:
            self.weights = softmax(backend, self.scores)
        else:
            sinks = xp.broadcast_to(backend.widen(call.sinks)[:, None, None], (*scores.shape[:3], 1))
            together = softmax(backend, xp.concat([self.scores, sinks], axis=-1))
            self.weights, self.sunk = together[..., :-1], together[..., -1:]
        self.dropout = dropout_factor(backend, call, rows, keys, self.weights.dtype)

    @property
    def kept(self) -> Array:
        """The weights after dropout."""
        return self._dropped(self.weights)

    def output(self) -> Array:
        return self.backend.cast(self._seeing_rows(self.kept @ self.v), self.call.q.dtype)

    def value_backward(self, grad: Array) -> Array:
        wide = self._seeing_rows(self.backend.widen(grad))
        return self.backend.cast(self._per_kv_head(self.kept.mT @ wide), grad.dtype)

    def backward(self, grad: Array, want_bias: bool) -> AttentionSignals:
        backend, call, wide = self.backend, self.call, self._seeing_rows(self.backend.widen(grad))
        d_weights = self._dropped(wide @ self.v.mT)
        d_scores = softmax_backward(backend, d_weights, self.weights)
        d_raw = d_scores * call.scale
        if (cap := call.softcap) is not None:
            d_raw = d_raw * cap_factor(backend, self.raw * (call.scale / cap), self.capped / cap, call.modified)
        d_bias, d_relative = self._by_bias(d_scores) if want_bias else (None, None)
        d_q, d_k, d_v = d_raw @ self.k, self._per_kv_head(d_raw.mT @ self.q), self.value_backward(grad)
        d_sinks = None if call.sinks is None else self._by_sink(d_weights * self.weights)
        signals = AttentionSignals(d_q, d_k, d_v, d_bias, sinks=d_sinks, relative_bias=d_relative)
        return signals.cast(backend, grad.dtype)

    def relevance(self, relevance: Array, out: Array, epsilon: float, want_bias: bool) -> AttentionSignals:
        """Dropout and the soft cap hand relevance on as it is."""
        backend, call = self.backend, self.call
        r_weights, r_v = self._matmul_rule(self._seeing_rows(relevance), self.kept, self.v, out, epsilon)
        r_scores = softmax_relevance(backend, r_weights, self.scores, self.weights)
        d_bias = d_relative = None
        if call.bias is not None or call.relative_bias is not None:  # the epsilon rule on their sum with the score
            share = r_scores / backend.stabilize(self.scores, epsilon)
            r_scores = self.capped * share
            if want_bias:
                d_bias, d_relative = self._by_bias(share)
        r_q, r_k = self._matmul_rule(r_scores, self.q, self.k.mT, self.raw, epsilon)
        return AttentionSignals(
            r_q,
            self._per_kv_head(r_k.mT),
            self._per_kv_head(r_v),
            times_operand(backend, d_bias, call.bias),
            sinks=None if call.sinks is None else times_operand(backend, self._by_sink(r_weights), call.sinks),
            relative_bias=times_operand(backend, d_relative, call.relative_bias),
        )

    def _dropped(self, weights: Array) -> Array:
        return weights if self.dropout is None else weights * self.dropout

    def _by_bias(self, signal: Array) -> tuple[Array | None, Array | None]:
        """A signal on the scores, summed to the shapes of the bias and the relative bias."""
        backend, call = self.backend, self.call
        return (
            None if call.bias is None else backend.sum_to(signal, call.bias.shape),
            None if call.relative_bias is None else relative_sums(backend, call, signal, self.rows, self.keys)[1],
        )

    def _by_sink(self, weighted: Array) -> Array:
        """The signal of the sinks, from the weights times their own signal."""
        xp = self.backend.xp
        return -xp.sum(self.sunk * xp.sum(weighted, axis=-1, keepdims=True), axis=(0, 2, 3))

    def _matmul_rule(self, relevance: Array, a: Array, b: Array, out: Array, epsilon: float) -> tuple[Array, Array]:
        """Eq. 15 for `out = a b`."""
        signal = relevance / self.backend.stabilize(2 * self.backend.widen(out), epsilon)
        return a * (signal @ b.mT), b * (a.mT @ signal)

    def _seeing_rows(self, rows: Array) -> Array:
        """`rows`, with zeros for the queries that see no key."""
        xp = self.backend.xp
        return xp.where(xp.all(self.scores == -math.inf, axis=-1, keepdims=True), 0.0, rows)

    def _per_query_head(self, x: Array) -> Array:
        group = self.call.q.shape[1] // x.shape[1]
        return self.backend.widen(x if group == 1 else self.backend.xp.repeat(x, group, axis=1))

    def _per_kv_head(self, x: Array) -> Array:
        xp = self.backend.xp
        return xp.sum(xp.reshape(x, (x.shape[0], self.call.k.shape[1], -1, *x.shape[2:])), axis=2)
