"""The gated delta rule in chunks (Yang et al. 2024), for array libraries that work in place.

In a chunk that starts from the state S, let D[t, s] = a_{s+1} ... a_t, g_t = a_1 ... a_t, and let the update
u_t = b_t (v_t - P_t^T k_t) be row t of U. With `*` elementwise,

    (I + b * D' * strictly_lower(K K^T)) U = b * (V - g' * K S)
    O = scale * (g * Q S + (D * Q K^T) U)
    next S = g_C S + (D[C] * K)^T U

D' and g' are D and g if `decay_first`, and otherwise their values one token earlier. Only S passes between chunks, so
all else is done for a span of chunks at once. The reverse pass keeps the state at the start of each span, and works
out the span's other states again, which is quicker than fetching them from memory.
"""

import math
from typing import Any, NamedTuple

from headwise.backend._delta_kernels import DeltaRuleCall, DeltaRuleSignals
from headwise.backend._in_place import InPlaceBackend
from headwise.backend._types import Array

_Heads = tuple[slice, slice]  # of samples, and of heads


class ChunkedDeltaRule(InPlaceBackend):
    """Attributes:
    delta_chunk: the most tokens in a chunk; a power of two.
    delta_span: the most tokens of a head that are worked on at once; a multiple of `delta_chunk`.
    delta_elements: the size that the arrays of a span aim for together. Samples and heads are batched up to it.
    """

    delta_chunk: int = 32
    delta_span: int = 256
    delta_elements: int = 1 << 21

    def delta_rule(self, call: DeltaRuleCall, keep: bool) -> tuple[Array, Array, Any]:
        batch, heads, length, width = call.v.shape
        if length == 1:
            return super().delta_rule(call, keep)
        xp, spans = self.xp, self._spans(length)
        # Tokens before heads in memory, so that merging the heads afterwards copies nothing.
        out = xp.permute_dims(_empty(self, call.v, batch, length, heads, width), (0, 2, 1, 3))
        final = _empty(self, call.state, *call.state.shape)
        starts = _empty(self, call.state, len(spans), *call.state.shape) if keep else None
        constants = _Constants.of(self, length, call.state)

        def work(group: _Heads) -> None:
            state = call.state[group]
            for index, tokens in enumerate(spans):
                if starts is not None:
                    starts[index][group] = state
                span = _Span(self, constants, call, (*group, tokens), state)
                span.scatter(span.output(), out)
                state = xp.reshape(span.states[-1], state.shape)
            final[group] = state

        self.run_jobs(work, self._head_groups(call))
        return out, final, starts

    def delta_rule_backward(
        self, grad: Array, grad_state: Array, call: DeltaRuleCall, saved: Any, hold_gates: bool
    ) -> DeltaRuleSignals:
        length = call.v.shape[2]
        if length == 1:
            return super().delta_rule_backward(grad, grad_state, call, saved, hold_gates)
        spans, constants = self._spans(length), _Constants.of(self, length, call.state)
        totals = [_empty(self, call.state, *a.shape) for a in call.sequences[: 3 if hold_gates else 5]]
        d_initial = _empty(self, call.state, *call.state.shape)

        def work(group: _Heads) -> None:
            d_state = grad_state[group]
            for index, tokens in reversed(list(enumerate(spans))):
                span = _Span(self, constants, call, (*group, tokens), saved[index][group])
                parts, d_start = span.backward(grad, d_state, hold_gates)
                for part, total in zip(parts, totals, strict=True):
                    span.scatter(part, total)
                d_state = self.xp.reshape(d_start, d_state.shape)
            d_initial[group] = d_state

        self.run_jobs(work, self._head_groups(call))
        d_q, d_k, d_v, d_log_alpha, d_beta = [*totals, None, None][:5]
        return DeltaRuleSignals(d_q, d_k, d_v, d_log_alpha, d_beta, d_initial)

    def delta_rule_scan(self, w: Array, u: Array, k: Array, decay: Array, state: Array) -> tuple[Array, Array]:
        """The sequential part. For each chunk c, from `S[0] = state`:

            U[c] = u[c] - w[c] S[c]        S[c + 1] = decay[c] S[c] + k[c]^T U[c]

        w and k are (chunks, B, C, Dk), u is (chunks, B, C, Dv), decay is (chunks, B) and state is (B, Dk, Dv), all in
        one dtype, float32 or better. Returns U, which may take the place of u, and S, (chunks + 1, B, Dk, Dv).
        """
        states = _empty(self, state, w.shape[0] + 1, *state.shape)
        states[0] = state
        decay, k = decay[..., None, None], k.mT
        for c in range(w.shape[0]):
            update, before, after = u[c], states[c], states[c + 1]
            update -= w[c] @ before
            self.xp.multiply(before, decay[c], out=after)
            after += k[c] @ update
        return u, states

    def delta_rule_scan_backward(
        self, w: Array, k: Array, decay: Array, d_u: Array, d_read: Array, d_state: Array
    ) -> tuple[Array, Array]:
        """The reverse of `delta_rule_scan`. For each chunk c, last first, from `dS[chunks] = d_state`:

            dU[c] = d_u[c] + k[c] dS[c + 1]        dS[c] = decay[c] dS[c + 1] + d_read[c] - w[c]^T dU[c]

        d_u and d_read, (chunks, B, Dk, Dv), are what a chunk's own outputs give to its U and S. Returns dU, which may
        take the place of d_u, and dS, (chunks + 1, B, Dk, Dv).
        """
        d_states = _empty(self, d_state, w.shape[0] + 1, *d_state.shape)
        d_states[-1] = d_state
        decay, w = decay[..., None, None], w.mT
        for c in reversed(range(w.shape[0])):
            d_update, d_before, d_after = d_u[c], d_states[c], d_states[c + 1]
            d_update += k[c] @ d_after
            self.xp.multiply(d_after, decay[c], out=d_before)
            d_before += d_read[c]
            d_before -= w[c] @ d_update
        return d_u, d_states

    def _spans(self, length: int) -> list[slice]:
        return [slice(start, min(start + self.delta_span, length)) for start in range(0, length, self.delta_span)]

    def _head_groups(self, call: DeltaRuleCall) -> list[_Heads]:
        batch, heads, length, key_width = call.k.shape
        width, size = call.v.shape[3], self.delta_chunk
        chunks = math.ceil(min(length, self.delta_span) / size)
        per_head = chunks * (key_width * width + 2 * size * (key_width + width + 2 * size))
        total = batch * heads * per_head
        # Equal groups, as many for each worker, unless there is too little work to share out.
        workers = self.worker_count() if total * len(self._spans(length)) > self.delta_elements // 4 else 1
        count = math.ceil(batch * heads / (workers * math.ceil(total / (workers * self.delta_elements))))
        count = count if count >= heads else math.ceil(heads / math.ceil(heads / count))
        samples = max(count // heads, 1)
        return [
            (slice(n, n + samples), slice(h, h + count))
            for n in range(0, batch, samples)
            for h in range(0, heads, count)
        ]


def _empty(backend: InPlaceBackend, like: Array, *shape: int) -> Array:
    return backend.xp.empty(shape, dtype=like.dtype, device=backend.device)


class _Constants(NamedTuple):
    """Masks of ones and zeros over the tokens of a chunk."""

    size: int
    lower: Array  # s <= t
    below: Array  # s < t
    corners: list[Array]  # for blocks of 2, 4, ... on the diagonal, the lower left quarter of each
    negligible: float  # a decay below it counts as zero, so that no product of two is denormal, which is slow
    coarse: float  # a number whose last digit is worth about `negligible`

    @staticmethod
    def of(backend: ChunkedDeltaRule, length: int, like: Array) -> "_Constants":
        levels = (min(length, backend.delta_chunk) - 1).bit_length()
        s = backend.arange(0, 1 << levels)
        t = s[:, None]
        masks = [s <= t, s < t, *((s < t) & ((s ^ t) >> level == 1) for level in range(levels))]
        lower, below, *corners = (backend.cast(mask, like.dtype) for mask in masks)
        limits = backend.xp.finfo(like.dtype)
        negligible = float(limits.smallest_normal) ** 0.4
        return _Constants(1 << levels, lower, below, corners, negligible, negligible / float(limits.eps))


class _Span:
    """Some chunks of some heads, solved. Arrays are (chunks, B, C, ...), where B counts samples times heads."""

    def __init__(
        self, backend: ChunkedDeltaRule, masks: _Constants, call: DeltaRuleCall, index: tuple[slice, ...], state: Array
    ) -> None:
        self.backend, self.xp, self.masks, self.call, self.index = backend, backend.xp, masks, call, index
        self.q, self.k, self.v, log_alpha, self.beta = map(self.gather, call.sequences)
        self.q *= call.scale
        self.decay, self.from_start = self._decays(log_alpha)  # D, g
        self.to_end, self.whole = self.decay[..., -1, :, None], self.from_start[..., -1, 0]
        if call.decay_first:
            self.read_decay, self.read_from_start = self.decay * masks.below, self.from_start
        else:
            self.read_decay, self.read_from_start = self._earlier(self.decay, 0.0), self._earlier(self.from_start, 1.0)
        keys = backend.copy(self.k).mT  # a matmul of an array with itself takes a slower route in NumPy
        self.scores, self.overlaps = self.q @ keys, self.k @ keys
        self.scores *= self.decay
        self.overlaps *= self.read_decay
        self.inverse = self._invert(self.overlaps * self.beta)
        weights = self.inverse * self.beta.mT
        self.w = self._flushed(weights * self.read_from_start.mT) @ self.k
        self.k_to_end = self.k * self.to_end
        state = self.xp.reshape(state, (-1, *state.shape[2:]))
        self.u, self.states = backend.delta_rule_scan(self.w, weights @ self.v, self.k_to_end, self.whole, state)

    def output(self) -> Array:
        out = self.q @ self.states[:-1]
        out *= self.from_start
        out += self.scores @ self.u
        return out

    def backward(self, grad: Array, d_state: Array, hold_gates: bool) -> tuple[list[Array], Array]:
        """The gradients of q, k, v and, unless held, the gates; and that of the span's first state."""
        xp, q, k, u, beta, d_out = self.xp, self.q, self.k, self.u, self.beta, self.gather(grad)
        d_u, d_states = self.backend.delta_rule_scan_backward(
            self.w,
            self.k_to_end,
            self.whole,
            self.scores.mT @ d_out,
            (q * self.from_start).mT @ d_out,
            xp.reshape(d_state, self.states.shape[1:]),
        )
        before, d_after = self.states[:-1], d_states[1:]
        d_update = self.inverse.mT @ d_u  # with what later tokens of the chunk pass back
        d_v = d_update * beta
        d_scores = d_out @ u.mT
        d_q = d_out @ before.mT
        d_q *= self.from_start
        if hold_gates:
            written = self.v * beta
            d_k = written @ d_after.mT
            d_k *= self.to_end
            d_k += ((d_out @ written.mT) * self.decay).mT @ q
            d_k -= ((d_v @ written.mT) * self.read_decay).mT @ k
            d_q += (d_scores * self.decay) @ k
            d_q *= self.call.scale
            return [d_q, d_k, d_v], d_states[0]

        d_overlaps = d_update @ u.mT
        d_k, read = u @ d_after.mT, d_update @ before.mT  # read becomes P_t d_update_t
        d_k *= self.to_end
        read *= self.read_from_start
        read_from_start, read_pairs = self._dot(k, read), d_overlaps * self.overlaps
        d_beta = self._dot(d_update, self.v) - read_from_start - xp.sum(read_pairs, axis=-1, keepdims=True)
        d_log_alpha = self._log_alpha_gradient(
            (d_scores * self.scores, self._dot(q, d_q)),
            (read_pairs * beta, read_from_start * beta),
            self._dot(k, d_k),
            self._dot(*(xp.reshape(a, (*a.shape[:2], 1, -1)) for a in (before, d_after))) * self.whole[..., None, None],
        )
        d_scores *= self.decay
        d_overlaps *= self.read_decay
        d_overlaps *= beta
        d_q += d_scores @ k
        d_q *= self.call.scale
        read *= beta
        d_k -= read
        d_k += d_scores.mT @ q
        d_k -= (d_overlaps + d_overlaps.mT) @ k
        return [d_q, d_k, d_v, d_log_alpha, d_beta], d_states[0]

    def _log_alpha_gradient(
        self, outputs: tuple[Array, Array], predictions: tuple[Array, Array], to_end: Array, whole: Array
    ) -> Array:
        """`log a_t` gets the term of every path that crosses token t. No term cancels, so a = 0 gives exactly 0.

        Paths into outputs and predictions come from a token (C, C) or from the chunk's start (C, 1). Paths into the
        next state come from a token (`to_end`) or from the start (`whole`).
        """
        rows = (slice(None), slice(None)) if self.call.decay_first else (slice(None, -1), slice(1, None))
        for total, erased, last in zip(outputs, predictions, (to_end.mT, whole), strict=True):
            total[..., rows[0], :] -= erased[..., rows[1], :]
            total[..., -1:, :] += last
        from_tokens, from_start = (self.masks.lower.mT @ total for total in outputs)  # that end at t or later
        return self._dot(from_tokens, self.masks.below) + from_start

    def gather(self, array: Array) -> Array:
        """A wide copy of this span's part of `array`. Zeros fill a short last chunk: they leave the state alone."""
        part, size = array[self.index], self.masks.size
        part = part if part.ndim == 4 else part[..., None]
        samples, heads, length, width = part.shape
        chunks = _empty(self.backend, self.call.state, math.ceil(length / size), samples, heads, size, width)
        if length % size:
            chunks[-1] = 0
        for chunked, flat in self._pieces(chunks, part):
            chunked[...] = flat
        return self.xp.reshape(chunks, (-1, samples * heads, size, width))

    def scatter(self, chunks: Array, array: Array) -> None:
        """The reverse of `gather`."""
        part = array[self.index] if array.ndim == 4 else array[self.index][..., None]
        for chunked, flat in self._pieces(self.xp.reshape(chunks, (-1, *part.shape[:2], *chunks.shape[2:])), part):
            flat[...] = chunked

    def _pieces(self, chunks: Array, flat: Array) -> list[tuple[Array, Array]]:
        """Matching views of (chunks, n, h, C, D) and (n, h, L, D): the whole chunks, and the rest."""
        size, (samples, heads, length, width) = self.masks.size, flat.shape
        count, rest = divmod(length, size)
        whole = self.xp.reshape(flat[:, :, : count * size], (samples, heads, count, size, width))
        pieces = [(chunks[:count], self.xp.permute_dims(whole, (2, 0, 1, 3, 4)))]
        return [*pieces, (chunks[count, :, :, :rest], flat[:, :, count * size :])] if rest else pieces

    def _decays(self, log_alpha: Array) -> tuple[Array, Array]:
        """Each exponent is summed by itself: differences of running sums would lose all that follows a small a."""
        xp, masks, least = self.xp, self.masks, math.log(self.masks.negligible)
        self.backend.fill_where(log_alpha, log_alpha < 2 * least, 2 * least)  # -inf times a mask's zero is NaN
        exponents = masks.lower @ (log_alpha * masks.below), masks.lower @ log_alpha
        for exponent in exponents:
            self.backend.fill_where(exponent, exponent < least, -math.inf)
            xp.exp(exponent, out=exponent)
        return exponents[0] * masks.lower, exponents[1]

    def _earlier(self, decay: Array, first: float) -> Array:
        return self.xp.concat([self.xp.full_like(decay[..., :1, :], first), decay[..., :-1, :]], axis=-2)

    def _invert(self, below: Array) -> Array:
        """`(I + below)^-1`, by doubling the solved blocks on the diagonal. A power series fails on repeated keys."""
        masks = self.masks
        inverse = (masks.lower - masks.below) - below * masks.corners[0]
        for corner in masks.corners[1:]:
            inverse -= self._flushed(self._flushed(inverse @ (below * corner)) @ inverse)
        return inverse

    def _flushed(self, array: Array) -> Array:
        """Round away the negligible, in place."""
        array += self.masks.coarse
        array -= self.masks.coarse
        return array

    def _dot(self, a: Array, b: Array) -> Array:
        return self.xp.sum(a * b, axis=-1, keepdims=True)
