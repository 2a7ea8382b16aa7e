"""The activations `f(x) = x * share(x)`, alone or as gates, each in one pass."""

import math
from typing import Any

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.memory import FLOAT32, address_of, fetch, put
from headwise_numpy._compiled.team import pieces
from headwise_numpy._compiled.vectors import (
    LANES,
    absolute,
    array,
    compiled,
    exp,
    full,
    helper,
    kernel,
    multiply_add,
    scratch,
    where_less,
)

_SILU, _GELU, _GELU_TANH, _RELU, _SIGMOID = range(5)  # as `headwise_numpy._elementwise` numbers them
_IN, _OUT = array(1, "C"), array(1, "C", written=True)
_PIECE = 1 << 12  # elements
_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # (1 + tanh u) / 2 is the sigmoid of 2u
_STRETCH, _FARTHEST = 0.3, 14.0  # beyond it, the normal tail is below the least float32


def _tail_polynomial() -> tuple[float, ...]:
    """P, highest power first, in `cdf(-a) = exp(-a^2 / 2) t P(t)` with `t = 1 / (1 + _STRETCH a)`."""

    def exact(t: float) -> float:
        a = (1 / t - 1) / _STRETCH
        return math.erfc(a / math.sqrt(2)) / 2 * math.exp(a * a / 2) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 9, (1 / (1 + _STRETCH * _FARTHEST), 1))
    return tuple(map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]))


_TAIL = _tail_polynomial()


@helper
def _sigmoid(x: Any) -> Any:
    small = exp(0 - absolute(x))
    return where_less(x, 0, small, 1) / (1 + small)


@helper
def _share(x: Any, kind: int) -> Any:
    if kind == _RELU:
        return where_less(0, x, 1, 0)
    if kind != _GELU:
        return _sigmoid(x * multiply_add(x * x, _TANH_SCALE * _TANH_CUBIC, _TANH_SCALE) if kind == _GELU_TANH else x)
    t, series = 1 / multiply_add(absolute(x), _STRETCH, 1), full(0)
    for coefficient in _TAIL:
        series = multiply_add(series, t, coefficient)
    tail = exp(-0.5 * x * x) * t * series
    return where_less(x, 0, tail, 1 - tail)


@compiled(*[types.int64] * 7)
def activate(kind: int, count: int, x: int, up: int, grad: int, out: int, d_up: int) -> None:
    """`f(x)` or `f(x) * up`; or with `grad`, their modified gradients. The sigmoid goes forward only.

    Vectors are addresses, with 0 for none, and have room for `count` elements rounded up to a multiple of LANES.
    """
    for at in range(0, 4 * count, 4 * LANES):
        gate = fetch(x + at, FLOAT32)
        y = _share(gate, kind)
        if grad:
            y = y * fetch(grad + at, FLOAT32)
            if up:
                y = 0.5 * y
                put(d_up + at, y * gate)
        elif kind != _SIGMOID:
            y = where_less(gate, 0, 0, gate) if kind == _RELU else gate * y
        put(out + at, y * fetch(up + at, FLOAT32) if up else y)


@helper
def _from(vector: Array, first: int) -> int:
    return address_of(vector[first:])  # type: ignore[no-any-return]


@kernel(types.int64, _IN, _IN, _IN, _OUT, _OUT)
def apply(team: int, kind: int, x: Array, up: Array, grad: Array, out: Array, d_up: Array) -> None:
    """`activate`, on arrays of any length. One that is absent is empty."""
    whole = len(x) - len(x) % LANES
    for at in pieces(team, len(x), _PIECE):
        count = min(_PIECE, whole - at)
        activate(kind, count, _from(x, at), _from(up, at), _from(grad, at), _from(out, at), _from(d_up, at))
        if whole < len(x) <= at + _PIECE:
            rest = scratch(5, LANES)
            for j in range(len(x) - whole):
                rest[0, j] = x[whole + j]
                rest[1, j], rest[2, j] = up[whole + j] if len(up) else 0, grad[whole + j] if len(grad) else 0
            first, step = address_of(rest), 4 * LANES
            given = first + step if len(up) else 0, first + 2 * step if len(grad) else 0
            activate(kind, 1, first, *given, first + 3 * step, first + 4 * step)
            for j in range(len(x) - whole):
                out[whole + j] = rest[3, j]
                if len(d_up):
                    d_up[whole + j] = rest[4, j]
