"""The gated delta rule for one head, in the chunks that `headwise.backend._chunked_delta` sets out.

All is transposed here, with one token in each lane: q and k are (Dk, CHUNK), v is (Dv, CHUNK), a matrix over two tokens
is (earlier, later), and the state is (Dv, Dk). So a factor for each token is one row, and no sum crosses lanes.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled import copies
from headwise_numpy._compiled.small_matmul import matmul
from headwise_numpy._compiled.team import pieces
from headwise_numpy._compiled.vectors import (
    LANES,
    absolute,
    array,
    compiled,
    full,
    helper,
    kernel,
    load,
    maker,
    multiply_add,
    scratch,
    store,
    total,
    where_less,
)

SPAN = 256  # tokens: the reverse pass is given the state before each span, and works out the others again
_CHUNK = 32
_NEGLIGIBLE = float(np.finfo(np.float32).smallest_normal) ** 0.4  # as in the shared chunks
_IN, _OUT, _STATE = array(2), array(2, written=True), array(2, "C", written=True)
# q, k, v, alpha, beta, the scale, and decay_first
_OPERANDS = (_IN, _IN, _IN, array(1), array(1), types.float32, types.boolean)
_EVERY_HEAD = (*[array(4)] * 3, array(3), array(3), types.float32, types.boolean)
_STATES, _HEADS_OUT = array(4, "C", written=True), array(4, written=True)


class _Chunk(NamedTuple):
    q: Array  # times the scale
    k: Array
    k_rows: Array  # (CHUNK, Dk)
    v: Array
    u: Array
    beta: Array
    decay: Array  # g in the first row, and then D
    read_decay: Array  # g' and D', likewise
    to_end: Array
    scores: Array
    overlaps: Array
    inverse: Array
    spare: Array  # in v's shape


@maker
def _new_chunk(key_width: int, width: int) -> _Chunk:
    q, k, k_rows = scratch(key_width, _CHUNK), scratch(key_width, _CHUNK), scratch(_CHUNK, key_width)
    v, u, spare = scratch(width, _CHUNK), scratch(width, _CHUNK), scratch(width, _CHUNK)
    beta, to_end = scratch(1, _CHUNK), scratch(1, _CHUNK)
    decay, read_decay = scratch(1 + _CHUNK, _CHUNK), scratch(1 + _CHUNK, _CHUNK)
    scores, overlaps, inverse = scratch(_CHUNK, _CHUNK), scratch(_CHUNK, _CHUNK), scratch(_CHUNK, _CHUNK)
    return _Chunk(q, k, k_rows, v, u, beta, decay, read_decay, to_end, scores, overlaps, inverse, spare)


@compiled(_STATE, _STATE, types.float32, _STATE)
def _times(a: Array, b: Array, factor: float, out: Array) -> None:
    """`out = a * b * factor`, where b may be one row."""
    for i in range(len(a)):
        for at in range(0, _CHUNK, LANES):
            store(out, i, at, load(a, i, at) * load(b, min(i, len(b) - 1), at) * factor)


@compiled(_STATE, _STATE, _STATE)
def _add_times(a: Array, b: Array, out: Array) -> None:
    """`out += a * b`, where b may be one row. If `out` is, it gets the sum of the rows."""
    for i in range(len(a)):
        row = min(i, len(out) - 1)
        for at in range(0, _CHUNK, LANES):
            store(out, row, at, multiply_add(load(a, i, at), load(b, min(i, len(b) - 1), at), load(out, row, at)))


@compiled(_IN, _STATE)
def _gather(tokens: Array, lanes: Array) -> None:
    """Zeros fill a short last chunk: they leave the state alone."""
    if len(tokens) < _CHUNK:
        copies.clear(lanes)
    copies.transpose(tokens, lanes)


@helper
def _set_decays(c: _Chunk, alpha: Array, beta: Array, decay_first: bool) -> None:
    for t in range(_CHUNK):
        a, c.beta[0, t] = (alpha[t], beta[t]) if t < len(alpha) else (np.float32(1), np.float32(0))
        for row in range(t + 1):
            before = c.decay[row, t - 1] if t else np.float32(1)
            c.decay[row, t] = after = np.float32(0) if before * a < _NEGLIGIBLE else before * a
            c.read_decay[row, t] = after if decay_first else before
        c.decay[t + 1, t] = 1
    for s in range(_CHUNK):
        c.to_end[0, s] = c.decay[1 + s, _CHUNK - 1]


@helper
def _invert(c: _Chunk) -> None:
    """`(I + overlaps * beta)^-1`, by substitution from the last row up."""
    for s in range(_CHUNK - 1, -1, -1):
        for at in range(0, _CHUNK, LANES):
            row = full(0)
            for t in range(s + 1, _CHUNK):
                row = multiply_add(load(c.inverse, t, at), -c.overlaps[s, t] * c.beta[0, t], row)
            store(c.inverse, s, at, where_less(absolute(row), _NEGLIGIBLE, 0, row))
        c.inverse[s, s] = 1


@helper
def _solve(c: _Chunk, k: Array, v: Array, alpha: Array, beta: Array, decay_first: bool, state: Array, at: int) -> None:
    """Find the updates U of the chunk that starts at a token."""
    _gather(k[at : at + _CHUNK], c.k)
    _gather(v[at : at + _CHUNK], c.v)
    copies.transpose(c.k, c.k_rows)
    _set_decays(c, alpha[at : at + _CHUNK], beta[at : at + _CHUNK], decay_first)
    matmul(c.k_rows[:, : len(c.k)], c.k, c.overlaps, False)
    _times(c.overlaps, c.read_decay[1:], 1, c.overlaps)
    _invert(c)
    matmul(state[:, : len(c.k)], c.k, c.spare, False)
    _times(c.spare, c.read_decay[:1], -1, c.spare)
    _times(c.spare, c.beta, 1, c.spare)
    _add_times(c.v, c.beta, c.spare)
    matmul(c.spare, c.inverse, c.u, False)


@helper
def _score(c: _Chunk, q: Array, scale: float) -> None:
    _gather(q, c.q)
    copies.scale(c.q, scale, c.q)
    matmul(c.k_rows[:, : len(c.k)], c.q, c.scores, False)
    _times(c.scores, c.decay[1:], 1, c.scores)


@helper
def _advance(c: _Chunk, before: Array, after: Array) -> None:
    copies.scale(before, c.decay[0, _CHUNK - 1], after)
    _times(c.u, c.to_end, 1, c.spare)
    matmul(c.spare, c.k_rows, after, True)


@compiled(*_OPERANDS, _STATE, array(3, written=True), _OUT)
def _forward_head(
    q: Array,
    k: Array,
    v: Array,
    alpha: Array,
    beta: Array,
    scale: float,
    decay_first: bool,
    state: Array,
    starts: Array,
    out: Array,
) -> None:
    """Advance `state`, whose rows are padded to whole vectors. Unless `starts` is empty, it gets that of each span."""
    c = _new_chunk(k.shape[1], v.shape[1])
    for at in range(0, len(k), _CHUNK):
        if len(starts) and at % SPAN == 0:
            copies.scale(state[:, : k.shape[1]], 1, starts[at // SPAN])
        _solve(c, k, v, alpha, beta, decay_first, state, at)
        _score(c, q[at : at + _CHUNK], scale)
        _times(c.q, c.decay[:1], 1, c.q)
        matmul(state[:, : len(c.k)], c.q, c.spare, False)
        matmul(c.u, c.scores, c.spare, True)
        copies.transpose(c.spare[:, : len(k) - at], out[at:])
        _advance(c, state, state)


@helper
def _sum_crossings(outputs: Array, erased: Array, ends: Array, whole: float, decay_first: bool, out: Array) -> None:
    """`log a_t` gets the term of every path that crosses token t. Paths from the chunk's start are in the first row."""
    for row in range(1 + _CHUNK):
        crossing = ends[0, row - 1] if row else whole
        for t in range(len(out) - 1, row - 1, -1):
            crossing += outputs[row, t]
            out[t] += crossing - erased[row, t] if decay_first else crossing
            crossing -= erased[row, t]


@helper
def _inner(a: Array, b: Array) -> float:
    sums = full(0)
    for i in range(len(a)):
        for at in range(0, a.shape[1], LANES):
            sums = multiply_add(load(a, i, at), load(b, i, at), sums)
    return total(sums)  # type: ignore[no-any-return]


@compiled(*_OPERANDS, array(3), _IN, types.boolean, _STATE, _OUT, _OUT, _OUT, _OUT)
def _backward_head(
    q: Array,
    k: Array,
    v: Array,
    alpha: Array,
    beta: Array,
    scale: float,
    decay_first: bool,
    starts: Array,
    grad: Array,
    hold_gates: bool,
    d_state: Array,
    d_q: Array,
    d_k: Array,
    d_v: Array,
    d_gates: Array,
) -> None:
    """Take `d_state` back to the start. The two rows of `d_gates`, for log alpha and beta, must start as zeros."""
    key_width, width = k.shape[1], v.shape[1]
    c, states = _new_chunk(key_width, width), np.zeros((SPAN // _CHUNK, width, d_state.shape[1]), np.float32)
    d_out, d_update, d_values = scratch(width, _CHUNK), scratch(width, _CHUNK), scratch(width, _CHUNK)
    d_queries, d_keys, read = scratch(key_width, _CHUNK), scratch(key_width, _CHUNK), scratch(key_width, _CHUNK)
    d_scores, d_overlaps, transposed = scratch(_CHUNK, _CHUNK), scratch(_CHUNK, _CHUNK), scratch(_CHUNK, _CHUNK)
    q_rows = scratch(_CHUNK, key_width)
    for at in range((len(k) - 1) // _CHUNK * _CHUNK, -1, -_CHUNK):
        index, count = at % SPAN // _CHUNK, min(_CHUNK, len(k) - at)
        if at + count == len(k) or (at + count) % SPAN == 0:
            copies.scale(starts[at // SPAN], 1, states[0])
            for i in range(index):
                _solve(c, k, v, alpha, beta, decay_first, states[i], at - (index - i) * _CHUNK)
                _advance(c, states[i], states[i + 1])
        state = states[index]
        _solve(c, k, v, alpha, beta, decay_first, state, at)
        _score(c, q[at : at + _CHUNK], scale)
        _gather(grad[at : at + _CHUNK], d_out)
        before, d_after = state[:, :key_width], d_state[:, :key_width]

        matmul(d_after, c.k, c.spare, False)
        _times(c.spare, c.to_end, 1, c.spare)
        copies.transpose(c.scores, transposed)
        matmul(d_out, transposed, c.spare, True)
        copies.transpose(c.inverse, transposed)
        matmul(c.spare, transposed, d_update, False)
        _times(d_update, c.beta, 1, d_values)
        copies.transpose(d_values[:, :count], d_v[at:])

        written = c.v if hold_gates else c.u
        if hold_gates:
            _times(c.v, c.beta, 1, written)
        matmul(before.T, d_out, d_queries, False)
        _times(d_queries, c.decay[:1], 1, d_queries)
        matmul(d_after.T, written, d_keys, False)
        _times(d_keys, c.to_end, 1, d_keys)
        matmul(c.u.T, d_out, d_scores, False)
        matmul(written.T, d_update, d_overlaps, False)
        if not hold_gates:
            matmul(before.T, d_update, read, False)
            _times(read, c.read_decay[:1], -1, read)
            outputs, erased = scratch(1 + _CHUNK, _CHUNK), scratch(1 + _CHUNK, _CHUNK)
            ends, d_beta = scratch(1, _CHUNK), scratch(1, _CHUNK)
            _add_times(c.q, d_queries, outputs[:1])
            _times(d_scores, c.scores, 1, outputs[1:])
            _add_times(c.k, read, erased[:1])
            _times(d_overlaps, c.overlaps, -1, erased[1:])
            _add_times(c.k, d_keys, ends)
            _add_times(d_update, c.v, d_beta)
            for row in range(1 + _CHUNK):
                for t in range(_CHUNK):
                    d_beta[0, t] += erased[row, t]
            copies.scale(d_beta[:, :count], 1, d_gates[1:, at:])
            _times(erased, c.beta, -1, erased)
            whole = _inner(state, d_state) * c.decay[0, _CHUNK - 1]
            _sum_crossings(outputs, erased, ends, whole, decay_first, d_gates[0, at : at + count])
            _add_times(read, c.beta, d_keys)

        _times(d_scores, c.decay[1:], 1, d_scores)
        matmul(c.k, d_scores, d_queries, True)
        copies.scale(d_queries, scale, d_queries)
        copies.transpose(d_queries[:, :count], d_q[at:])
        if hold_gates:
            matmul(written.T, d_out, d_scores, False)
            _times(d_scores, c.decay[1:], 1, d_scores)
        copies.transpose(d_scores, transposed)
        matmul(c.q, transposed, d_keys, True)
        _times(d_overlaps, c.read_decay[1:], -1, d_overlaps)
        _times(d_overlaps, c.beta, 1, d_overlaps)
        copies.transpose(d_overlaps, transposed)
        for s in range(0 if hold_gates else _CHUNK):  # each k of an overlap gets its share
            for t in range(s + 1, _CHUNK):
                transposed[s, t] = d_overlaps[s, t]
        matmul(c.k, transposed, d_keys, True)
        copies.transpose(d_keys[:, :count], d_k[at:])

        copies.scale(d_state, c.decay[0, _CHUNK - 1], d_state)
        _times(d_out, c.decay[:1], 1, d_out)
        copies.transpose(c.q, q_rows)
        matmul(d_out, q_rows, d_state, True)
        _times(d_values, c.read_decay[:1], -1, d_values)
        matmul(d_values, c.k_rows, d_state, True)


@kernel(*_EVERY_HEAD, _STATES, array(5, written=True), _HEADS_OUT)
def forward(
    team: int,
    q: Array,
    k: Array,
    v: Array,
    alpha: Array,
    beta: Array,
    scale: float,
    decay_first: bool,
    state: Array,
    starts: Array,
    out: Array,
) -> None:
    """`_forward_head` for every sample and head, which are the first two axes of each array."""
    for piece in pieces(team, len(q) * q.shape[1], 1):
        i = divmod(piece, q.shape[1])
        _forward_head(q[i], k[i], v[i], alpha[i], beta[i], scale, decay_first, state[i], starts[i], out[i])


@kernel(*_EVERY_HEAD, array(5), array(4), types.boolean, _STATES, *[_HEADS_OUT] * 4)
def backward(
    team: int,
    q: Array,
    k: Array,
    v: Array,
    alpha: Array,
    beta: Array,
    scale: float,
    decay_first: bool,
    starts: Array,
    grad: Array,
    hold_gates: bool,
    d_state: Array,
    d_q: Array,
    d_k: Array,
    d_v: Array,
    d_gates: Array,
) -> None:
    """`_backward_head` likewise."""
    for piece in pieces(team, len(q) * q.shape[1], 1):
        i = divmod(piece, q.shape[1])
        operands = (q[i], k[i], v[i], alpha[i], beta[i], scale, decay_first, starts[i], grad[i], hold_gates)
        _backward_head(*operands, d_state[i], d_q[i], d_k[i], d_v[i], d_gates[i])
