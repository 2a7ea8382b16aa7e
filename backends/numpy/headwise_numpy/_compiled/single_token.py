"""A linear layer and attention for one token, which read each weight or key once and so pack nothing.

Vectors are known by their addresses, so that a table of integers can describe a whole decoding step.
"""

import math

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.memory import FLOAT32, address_of, fetch, fetch_one, number, prefetch, put, size_of
from headwise_numpy._compiled.team import pieces
from headwise_numpy._compiled.vectors import LANES, array, compiled, exp, full, kernel, multiply_add, total

_AHEAD = 1024  # bytes by which each stream of weights is asked for early: a processor's own guesses end with the page
PIECE = 1 << 17  # bytes of weights that a thread takes at once
_LOWEST = float(np.finfo(np.float32).min)
_WORD = types.int64


@compiled(*[_WORD] * 8)
def times_vector(matrix: int, kind: int, columns: int, x: int, bias: int, out: int, first: int, stop: int) -> None:
    """Rows `first` to `stop - 1` of `matrix x + bias`. A `bias` of 0 stands for none."""
    size, whole, last = size_of(kind), columns - columns % LANES, stop - 1
    gap = (last - first) // 4 + 1  # four streams keep more reads in flight than one
    for r0 in range(first, first + gap):
        r1, r2, r3 = min(r0 + gap, last), min(r0 + 2 * gap, last), min(r0 + 3 * gap, last)
        step = columns * size
        w0, w1, w2, w3 = matrix + r0 * step, matrix + r1 * step, matrix + r2 * step, matrix + r3 * step
        s0 = s1 = s2 = s3 = full(0)
        for j in range(0, whole, LANES):
            at, part = j * size, fetch(x + 4 * j, FLOAT32)
            for w in (w0, w1, w2, w3):
                prefetch(w + at + _AHEAD)
            s0, s1 = multiply_add(fetch(w0 + at, kind), part, s0), multiply_add(fetch(w1 + at, kind), part, s1)
            s2, s3 = multiply_add(fetch(w2 + at, kind), part, s2), multiply_add(fetch(w3 + at, kind), part, s3)
        for row, result in ((r0, total(s0)), (r1, total(s1)), (r2, total(s2)), (r3, total(s3))):
            for j in range(whole, columns):
                result += fetch_one(matrix + row * step + j * size, kind) * number(x, j)
            put(out + 4 * row, result + number(bias, row) if bias else result)


@compiled(*[_WORD] * 6, types.float32, _WORD, array(1, "C", written=True))
def attend(
    q: int, keys: int, values: int, count: int, width: int, value_width: int, scale: float, out: int, memory: Array
) -> None:
    """One head's query, on `count` contiguous keys and values that it sees. `memory` has room for LANES more scores."""
    memory[count : count + LANES], scores = -math.inf, address_of(memory)
    peak, whole = np.float32(_LOWEST), width - width % LANES
    for j in range(count):
        key, sums = keys + 4 * j * width, full(0)
        for d in range(0, whole, LANES):
            prefetch(key + 4 * d + 2 * _AHEAD)
            sums = multiply_add(fetch(q + 4 * d, FLOAT32), fetch(key + 4 * d, FLOAT32), sums)
        score = total(sums)
        for d in range(whole, width):
            score += number(q, d) * number(key, d)
        memory[j] = score = score * scale
        peak = max(peak, score)
    sums = full(0)
    for j in range(0, count, LANES):
        weights = exp(fetch(scores + 4 * j, FLOAT32) - peak)
        put(scores + 4 * j, weights)
        sums = sums + weights
    weight, whole = total(sums), value_width - value_width % LANES
    if weight == 0:  # every score is -inf
        weight = np.float32(1)
    for d in range(0, whole, LANES):
        sums = full(0)
        for j in range(count):
            prefetch(values + 4 * (j * value_width + d) + 4 * _AHEAD)
            sums = multiply_add(memory[j], fetch(values + 4 * (j * value_width + d), FLOAT32), sums)
        put(out + 4 * d, sums / weight)
    for d in range(whole, value_width):
        rest = np.float32(0)
        for j in range(count):
            rest += memory[j] * number(values, j * value_width + d)
        put(out + 4 * d, rest / weight)


@kernel(array(1, "C"), array(2, dtype="uint8"), _WORD, array(1, "C"), array(1, "C", written=True))
def linear(team: int, x: Array, weight: Array, kind: int, bias: Array, out: Array) -> None:
    """`out = W x + bias`, for a contiguous W. `bias` may be empty."""
    step, vectors = (
        4 * max(PIECE // (4 * len(x) * size_of(kind)), 1),
        (address_of(x), address_of(bias), address_of(out)),
    )
    for first in pieces(team, len(out), step):
        times_vector(address_of(weight), kind, len(x), *vectors, first, min(first + step, len(out)))


@kernel(array(4, "C"), array(4), array(4), types.float32, array(4, "C", written=True))
def attention(team: int, q: Array, k: Array, v: Array, scale: float, out: Array) -> None:
    """Each head has one query, which sees every key. Each head of `k` and `v` is contiguous."""
    heads, (_, kv_heads, count, width) = q.shape[1], k.shape
    memory = np.empty(count + LANES, np.float32)
    for piece in pieces(team, len(q) * heads, 1):
        n, h = divmod(piece, heads)
        kv = h // (heads // kv_heads)
        operands = address_of(q[n, h]), address_of(k[n, kv]), address_of(v[n, kv])
        attend(*operands, count, width, v.shape[3], scale, address_of(out[n, h]), memory)
