"""Attention with an online softmax (Dao et al. 2022), on a panel of queries and a block of keys at a time.

Scores are held as (keys, queries), with one query in each lane. So the softmax needs no sum across lanes, and keys and
values are read where they lie. Query i sees the keys j with `bounds[i, 0] <= j < bounds[i, 1]` and `real[j]`.
`bounds` and `real` may have one sample for all, and `real` may then have no keys.

The other terms of a softmax are `limit`, the soft cap or 0; `bias`, (N, H, Lq, Lk); `line`, the relative bias, reversed
and with PANEL more columns; and `sinks`. An array that is absent is empty.
"""

import math

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled import copies
from headwise_numpy._compiled import scores as shaping
from headwise_numpy._compiled.memory import address_of
from headwise_numpy._compiled.small_matmul import matmul
from headwise_numpy._compiled.team import add, pieces, wait_until
from headwise_numpy._compiled.vectors import (
    LANES,
    array,
    compiled,
    exp,
    full,
    helper,
    kernel,
    load,
    multiply_add,
    scratch,
    store,
    where_less,
)

PANEL = 32  # queries
SLOPE, RATIO = shaping.SLOPE, shaping.RATIO
_BLOCK = 144  # keys: their scores and their rows of k or v fit the first cache
_LOWEST = float(np.finfo(np.float32).min)
_TINY = 1e-30  # only a query that sees no key has a total, or an inverse of it, below this
_IN, _OUT = array(4), array(4, written=True)
_SCRATCH = array(2, "C", written=True)
# q, k, v, the scale, bounds, real, and the other terms
_OPERANDS = (_IN, _IN, _IN, types.float32, array(3, dtype="int64"), array(2, dtype="boolean"))
_TERMS = (types.float32, _IN, array(2, "C"), array(1))


@helper
def _seen_by_any(bounds: Array) -> tuple[int, int]:
    start, stop = 1 << 62, 0
    for i in range(len(bounds)):
        if bounds[i, 0] < bounds[i, 1]:
            start, stop = min(start, bounds[i, 0]), max(stop, bounds[i, 1])
    return start, stop


@helper
def _add_biases(
    scores: Array, room: Array, bias: Array, line: Array, at: tuple[int, int, int, int, int], key_count: int
) -> None:
    n, h, first, start, stop = at
    if bias.size:
        copies.transpose(bias[n, h, first : first + PANEL, start:stop], room)
        shaping.add(scores, stop - start, room)
    if line.size:
        shaping.add_relative(scores, stop - start, line, h, first - start + key_count - 1)


@compiled(_SCRATCH, array(2, dtype="int64"), array(1, dtype="boolean"), types.intp, types.intp)
def _hide(scores: Array, bounds: Array, real: Array, start: int, stop: int) -> None:
    for i in range(len(bounds)):
        for j in range(start, min(bounds[i, 0], stop)):
            scores[j - start, i] = -math.inf
        for j in range(max(bounds[i, 1], start), stop):
            scores[j - start, i] = -math.inf
    for j in range(start, min(stop, len(real))):
        if not real[j]:
            for at in range(0, PANEL, LANES):
                store(scores, j - start, at, full(-math.inf))


@compiled(_SCRATCH, types.intp, _SCRATCH, _SCRATCH)
def _softmax_step(scores: Array, count: int, running: Array, sums: Array) -> None:
    """Turn `count` rows of scores into weights. `running` has the peaks and totals, and `sums` the weighted values."""
    for at in range(0, PANEL, LANES):
        peak = before = load(running, 0, at)
        for j in range(count):
            score = load(scores, j, at)
            peak = where_less(peak, score, score, peak)
        total = full(0)
        for j in range(count):
            weight = exp(load(scores, j, at) - peak)
            store(scores, j, at, weight)
            total = total + weight
        fading = exp(before - peak)
        store(running, 0, at, peak)
        store(running, 1, at, load(running, 1, at) * fading + total)
        for d in range(len(sums)):
            store(sums, d, at, load(sums, d, at) * fading)


@kernel(*_OPERANDS, *_TERMS, _OUT, _OUT)
def forward(
    team: int,
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    bounds: Array,
    real: Array,
    limit: float,
    bias: Array,
    line: Array,
    sinks: Array,
    out: Array,
    statistics: Array,
) -> None:
    """`statistics` gets each query's peak and 1 / total."""
    q_rows, q_lanes = scratch(PANEL, q.shape[3]), scratch(q.shape[3], PANEL)
    sums, scores, running = scratch(v.shape[3], PANEL), scratch(_BLOCK, PANEL), scratch(2, PANEL)
    room, heads, panels = scratch(_BLOCK, PANEL), q.shape[1], (q.shape[2] + PANEL - 1) // PANEL
    for piece in pieces(team, len(q) * heads * panels, 1):
        n, h = divmod(piece // panels, heads)
        first = (panels - 1 - piece % panels) * PANEL  # a causal head's longest piece comes first
        kv, seen = h // (heads // k.shape[1]), bounds[min(n, len(bounds) - 1), first : first + PANEL]
        copies.scale(q[n, h, first : first + PANEL], scale, q_rows)
        copies.transpose(q_rows[:, : len(q_lanes)], q_lanes)
        for at in range(0, PANEL, LANES):
            store(running, 0, at, full(_LOWEST))
            store(running, 1, at, full(0))
        copies.clear(sums)
        low, high = _seen_by_any(seen)
        for start in range(low, high, _BLOCK):
            stop = min(start + _BLOCK, high)
            matmul(k[n, kv, start:stop], q_lanes, scores, False)
            if limit:
                shaping.cap(scores, room, stop - start, limit, shaping.FORWARD, 0)
            _add_biases(scores, room, bias, line, (n, h, first, start, stop), k.shape[2])
            _hide(scores, seen, real[min(n, len(real) - 1)], start, stop)
            _softmax_step(scores, stop - start, running, sums)
            matmul(v[n, kv, start:stop].T, scores[: stop - start], sums, True)
        for at in range(0, PANEL, LANES):
            before, total = load(running, 0, at), load(running, 1, at)
            sink = sinks[h] if sinks.size else -math.inf
            peak = where_less(before, sink, sink, before)
            fading = exp(before - peak)
            inverse = where_less(total, _TINY, 0, 1 / (total * fading + exp(sink - peak)))
            store(running, 0, at, peak)
            store(running, 1, at, inverse)
            for d in range(len(sums)):
                store(sums, d, at, where_less(total, _TINY, 0, load(sums, d, at) * (fading * inverse)))
        copies.transpose(running[:, : len(seen)], statistics[n, h, first:])
        copies.transpose(sums[:, : len(seen)], out[n, h, first:])


@compiled(_SCRATCH, _SCRATCH, types.intp, _SCRATCH, _SCRATCH, types.float32)
def _softmax_reverse(
    scores: Array, d_scores: Array, count: int, by_query: Array, factors: Array, epsilon: float
) -> None:
    """Turn scores into weights, and the weights' signal into the scores'. `by_query` has peaks and `signal . out`."""
    for at in range(0, PANEL, LANES):
        peak, along = load(by_query, 0, at), load(by_query, 1, at)
        for j in range(count):
            score = load(scores, j, at)
            weight = exp(score - peak)
            signal = (load(d_scores, j, at) - along) * weight
            if len(factors):
                signal = signal * where_less(score, _LOWEST, 0, load(factors, j, at))
            if epsilon:
                signal = signal * shaping.damping(score, epsilon)
            store(scores, j, at, weight)
            store(d_scores, j, at, signal)


@helper
def _prepare_signal(by_query: Array, signal_lanes: Array, out_lanes: Array) -> None:
    """Weights stay unnormalised, so the signal is divided by their total. `signal . out` takes that total's place."""
    for at in range(0, PANEL, LANES):
        inverse, along = load(by_query, 1, at), full(0)
        for d in range(len(signal_lanes)):
            share = where_less(inverse, _TINY, 0, load(signal_lanes, d, at) * inverse)
            store(signal_lanes, d, at, share)
            along = multiply_add(share, load(out_lanes, d, at), along)
        store(by_query, 1, at, along)


@kernel(
    *[*_OPERANDS, *_TERMS, _IN, _IN, _IN, types.float32, types.float32, types.intp, types.boolean, types.intp],
    *[array(1, "C", "int64", written=True), _OUT, _OUT, _OUT],
)
def backward(
    team: int,
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    bounds: Array,
    real: Array,
    limit: float,
    bias: Array,
    line: Array,
    sinks: Array,
    out: Array,
    statistics: Array,
    signal: Array,
    epsilon: float,
    sum_epsilon: float,
    back: int,
    only_values: bool,
    stripes: int,
    finished: Array,
    d_q: Array,
    d_k: Array,
    d_v: Array,
) -> None:
    """`epsilon` asks for the exact rule on the scaled `q k^T`, and `sum_epsilon` on its sum with a bias.

    `back` is the cap's factor. The panels that read one key/value head are dealt into `stripes`. Each has its own sums
    for k and v, and adds them in turn: `finished` counts those that have, from zero, for each such head.
    """
    (_, kv_heads, key_count, width), value_width = k.shape, v.shape[3]
    group, panels = q.shape[1] // kv_heads, (q.shape[2] + PANEL - 1) // PANEL
    q_rows, q_lanes, d_q_lanes = scratch(PANEL, width), scratch(width, PANEL), scratch(width, PANEL)
    signal_rows, signal_lanes = scratch(PANEL, value_width), scratch(value_width, PANEL)
    out_lanes, by_query = scratch(value_width, PANEL), scratch(2, PANEL)
    scores, d_scores = scratch(_BLOCK, PANEL), scratch(_BLOCK, PANEL)
    factors, room = scratch(_BLOCK, PANEL), scratch(_BLOCK, PANEL)
    k_sums, v_sums = scratch(key_count, width), scratch(key_count, value_width)
    has_factors = limit != 0 or epsilon != 0
    for piece in pieces(team, len(finished) * stripes, 1):
        owner, stripe = divmod(piece, stripes)
        n, kv = divmod(owner, kv_heads)
        for index in range(group * panels):
            if (index // panels + index % panels) % stripes != stripe:  # so each gets long panels and short ones
                continue
            h, first = kv * group + index // panels, index % panels * PANEL
            seen = bounds[min(n, len(bounds) - 1), first : first + PANEL]
            count = len(seen)
            copies.scale(q[n, h, first : first + PANEL], scale, q_rows)
            copies.transpose(q_rows[:, : len(q_lanes)], q_lanes)
            copies.transpose(statistics[n, h, first : first + PANEL], by_query)
            copies.transpose(signal[n, h, first : first + PANEL], signal_lanes)
            copies.transpose(out[n, h, first : first + PANEL], out_lanes)
            _prepare_signal(by_query, signal_lanes, out_lanes)
            copies.transpose(signal_lanes, signal_rows)
            copies.clear(d_q_lanes)
            low, high = _seen_by_any(seen)
            for start in range(low, high, _BLOCK):
                stop = min(start + _BLOCK, high)
                keys, size = k[n, kv, start:stop], stop - start
                matmul(keys, q_lanes, scores, False)
                if has_factors:
                    shaping.cap(scores, factors, size, limit, back, epsilon)
                _add_biases(scores, room, bias, line, (n, h, first, start, stop), key_count)
                _hide(scores, seen, real[min(n, len(real) - 1)], start, stop)
                if not only_values:
                    matmul(v[n, kv, start:stop], signal_lanes, d_scores, False)
                _softmax_reverse(scores, d_scores, size, by_query, factors[: size * has_factors], sum_epsilon)
                matmul(scores[:size, :count], signal_rows, v_sums[start:stop], True)
                if not only_values:
                    matmul(d_scores[:size, :count], q_rows, k_sums[start:stop], True)
                    matmul(keys.T, d_scores[:size], d_q_lanes, True)
            copies.scale(d_q_lanes, scale, d_q_lanes)
            copies.transpose(d_q_lanes[:, :count], d_q[n, h, first:])
        wait_until(address_of(finished[owner:]), stripe)
        copies.move(k_sums, d_k[n, kv], stripe > 0)
        copies.move(v_sums, d_v[n, kv], stripe > 0)
        add(address_of(finished[owner:]), 1)
