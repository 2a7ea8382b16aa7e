"""The kernels of one token. Their arrays are so small that NumPy's time would go on calls, not on arithmetic.

Vectors are known by their addresses, so that a table of integers can describe a whole step.
"""

import math

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import LANES, array, compiled, exp, full, helper, multiply_add, total
from headwise_numpy._compiled.weights import FLOAT32, fetch, fetch_one, prefetch, put, size_of

_AHEAD = 1024  # bytes by which each stream of weights is asked for early: a processor's own guesses end with the page
_WORD = types.int64


@helper
def number(address: int, index: int) -> float:
    return fetch_one(address + 4 * index, FLOAT32)  # type: ignore[no-any-return]


@compiled(*[_WORD] * 8)
def _times_vector(matrix: int, kind: int, columns: int, x: int, bias: int, out: int, first: int, stop: int) -> None:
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


@helper
def turn(x: int, cos: int, sin: int, width: int, pairs: int, interleaved: int, out: int) -> None:
    """RoPE on one head."""
    step, gap = (2, 1) if interleaved else (1, pairs)
    for i in range(pairs):
        a, b, c, s = number(x, step * i), number(x, step * i + gap), number(cos, i), number(sin, i)
        put(out + 4 * step * i, a * c - b * s)
        put(out + 4 * (step * i + gap), a * s + b * c)
    for j in range(2 * pairs, width):
        put(out + 4 * j, number(x, j))


@compiled(*[_WORD] * 6, types.float32, _WORD, array(1, "C", written=True))
def _attend(
    q: int, keys: int, values: int, count: int, width: int, value_width: int, scale: float, out: int, memory: Array
) -> None:
    """One head's query, on `count` contiguous keys and values that it sees. `memory` has room for LANES more scores."""
    memory[count : count + LANES], scores = -math.inf, _WORD(memory.ctypes.data)
    peak, whole = np.float32(-math.inf), width - width % LANES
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


@compiled(array(2, "C"), array(1, "C"), array(1, "C"), types.boolean, array(2, "C", written=True))
def rope(x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    """`x` is (heads, width)."""
    for h in range(len(x)):
        tables = _WORD(cos.ctypes.data), _WORD(sin.ctypes.data)
        turn(_WORD(x[h].ctypes.data), *tables, x.shape[1], len(cos), _WORD(interleaved), _WORD(out[h].ctypes.data))


@compiled(array(2, "C"), array(3), array(3), types.float32, array(2, "C", written=True), array(1, "C", written=True))
def attention(q: Array, k: Array, v: Array, scale: float, out: Array, memory: Array) -> None:
    """`q` is (heads, width), and sees every key. Each head of `k` and `v` is contiguous."""
    for h in range(len(q)):
        kv = h // (len(q) // len(k))
        operands = _WORD(q[h].ctypes.data), _WORD(k[kv].ctypes.data), _WORD(v[kv].ctypes.data)
        _attend(*operands, k.shape[1], k.shape[2], v.shape[2], scale, _WORD(out[h].ctypes.data), memory)
