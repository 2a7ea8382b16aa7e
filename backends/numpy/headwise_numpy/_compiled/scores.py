"""The soft cap and the two biases, on a block of attention's scores: (keys, queries), with one query in each lane."""

from typing import Any

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import (
    LANES,
    absolute,
    array,
    compiled,
    full,
    helper,
    load,
    multiply_add,
    store,
    where_less,
)

FORWARD, SLOPE, RATIO = range(3)  # what `cap` works out for the way back: nothing, or that factor of the cap
_FLAT = 9.0  # from here on, tanh is 1 in float32
_LOWEST = float(np.finfo(np.float32).min)
_BLOCK = array(2, "C", written=True)


def _lambert(depth: int) -> tuple[tuple[float, ...], ...]:
    """`tanh(x) / x = 1 / (1 + x^2 / (3 + x^2 / (5 + ...)))`, cut off, as the quotient of two polynomials in x^2."""
    above, below = np.poly1d([1.0]), np.poly1d([2.0 * depth - 1])
    for odd in range(2 * depth - 3, 0, -2):
        above, below = below, odd * below + np.poly1d([1.0, 0.0]) * above
    return tuple(tuple(map(float, each.coeffs / below(0))) for each in (above, below))


_ABOVE, _BELOW = _lambert(13)  # within 4e-8 of tanh up to _FLAT, and no term is negative


@helper
def _polynomial(c: tuple[float, ...], x: Any) -> Any:
    high = multiply_add(multiply_add(multiply_add(c[0], x, c[1]), x, c[2]), x, c[3])
    return multiply_add(multiply_add(multiply_add(high, x, c[4]), x, c[5]), x, c[6])


@helper
def damping(x: Any, epsilon: float) -> Any:
    """`x / stab(x)`, and 0 at a hidden score."""
    size = absolute(x)
    return where_less(x, _LOWEST, 0, size / (size + epsilon))


@compiled(_BLOCK, _BLOCK, types.intp, types.float32, types.intp, types.float32)
def cap(scores: Array, factors: Array, count: int, limit: float, back: int, epsilon: float) -> None:
    """Cap `count` rows at `limit`, unless that is 0. Set `factors` to what their signal takes to reach `q k^T`.

    With `epsilon`, that includes the exact rule's `s / (2s + eps sign(s))`.
    """
    inverse = np.float32(1) / limit
    for j in range(count):
        for at in range(0, scores.shape[1], LANES):
            score, factor = load(scores, j, at), full(1)
            if epsilon:
                factor = 0.5 * damping(score, epsilon)
            if limit:
                x = score * inverse
                near = where_less(x, -_FLAT, -_FLAT, where_less(_FLAT, x, _FLAT, x))
                ratio = _polynomial(_ABOVE, near * near) / _polynomial(_BELOW, near * near)
                tanh = near * ratio
                store(scores, j, at, tanh * limit)
                if back == SLOPE:
                    factor = factor * (1 - tanh * tanh)
                elif back == RATIO:
                    factor = factor * where_less(_FLAT, absolute(x), 1 / absolute(x), ratio)
            if back != FORWARD:
                store(factors, j, at, factor)


@compiled(_BLOCK, types.intp, _BLOCK)
def add(scores: Array, count: int, bias: Array) -> None:
    for j in range(count):
        for at in range(0, scores.shape[1], LANES):
            store(scores, j, at, load(scores, j, at) + load(bias, j, at))


@compiled(_BLOCK, types.intp, array(2, "C"), types.intp, types.intp)
def add_relative(scores: Array, count: int, line: Array, head: int, corner: int) -> None:
    """Add `line[head, corner + query - key]`: a key's row is one run of the line."""
    for j in range(count):
        for at in range(0, scores.shape[1], LANES):
            store(scores, j, at, load(scores, j, at) + load(line, head, corner + at - j))
