"""The activations `f(x) = x * share(x)`, alone or as gates, each in one pass. Arrays are (rows, WIDTH)."""

import math
from typing import Any

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import (
    LANES,
    absolute,
    array,
    compiled,
    exp,
    full,
    helper,
    load,
    multiply_add,
    store,
    where_less,
)

WIDTH = LANES
SILU, GELU, GELU_TANH = range(3)
_IN, _OUT = array(2, "C"), array(2, "C", written=True)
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
def sigmoid(x: Any) -> Any:
    small = exp(0 - absolute(x))
    return where_less(x, 0, small, 1) / (1 + small)


@helper
def _share(x: Any, kind: int) -> Any:
    if kind != GELU:
        return sigmoid(x if kind == SILU else x * multiply_add(x * x, _TANH_SCALE * _TANH_CUBIC, _TANH_SCALE))
    t, series = 1 / multiply_add(absolute(x), _STRETCH, 1), full(0)
    for coefficient in _TAIL:
        series = multiply_add(series, t, coefficient)
    tail = exp(-0.5 * x * x) * t * series
    return where_less(x, 0, tail, 1 - tail)


@compiled(types.int64, _IN, _IN, _OUT)
def scaled(kind: int, values: Array, x: Array, out: Array) -> None:
    """`values * share(x)`: f itself if the values are x, and its modified gradient if they are a signal."""
    for i in range(len(out)):
        store(out, i, 0, load(values, i, 0) * _share(load(x, i, 0), kind))


@compiled(types.int64, _IN, _IN, _OUT)
def gated(kind: int, gate: Array, up: Array, out: Array) -> None:
    for i in range(len(out)):
        x = load(gate, i, 0)
        store(out, i, 0, x * _share(x, kind) * load(up, i, 0))


@compiled(types.int64, _IN, _IN, _IN, _OUT, _OUT)
def gated_modified_backward(kind: int, grad: Array, gate: Array, up: Array, d_gate: Array, d_up: Array) -> None:
    for i in range(len(grad)):
        x = load(gate, i, 0)
        half = 0.5 * _share(x, kind) * load(grad, i, 0)
        store(d_gate, i, 0, half * load(up, i, 0))
        store(d_up, i, 0, half * x)
