"""Elementwise activations f, each with its slope f'(x) and its ratio f(x) / x, the slope of the identity rule."""

import math
from collections.abc import Callable
from typing import NamedTuple

from headwise.backend._arrays import ArrayLibrary
from headwise.backend._types import Array

Formula = Callable[[ArrayLibrary, Array], Array]
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
_RATIO_EPSILON = 1e-10


class Activation(NamedTuple):
    value: Formula
    slope: Formula
    ratio: Formula


def sigmoid(backend: ArrayLibrary, x: Array) -> Array:
    xp = backend.xp
    small = xp.exp(-xp.abs(x))  # cannot overflow
    return xp.where(x >= 0, 1.0, small) / (1 + small)


def _sigmoid_slope(backend: ArrayLibrary, x: Array) -> Array:
    return sigmoid(backend, x) * sigmoid(backend, -x)


def _normal_cdf(backend: ArrayLibrary, x: Array) -> Array:
    return 0.5 + 0.5 * backend.erf(x * math.sqrt(0.5))


def _normal_density(backend: ArrayLibrary, x: Array) -> Array:
    return backend.xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _tanh_cdf(backend: ArrayLibrary, x: Array) -> Array:
    return 0.5 + 0.5 * backend.xp.tanh(_TANH_SCALE * x * (1 + _TANH_CUBIC * x * x))


def _tanh_density(backend: ArrayLibrary, x: Array) -> Array:
    cdf = _tanh_cdf(backend, x)
    return 2 * cdf * (1 - cdf) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)


def _step(backend: ArrayLibrary, x: Array) -> Array:
    return backend.cast(x > 0, x.dtype)


def _self_gated(gate: Formula, gate_slope: Formula) -> Activation:
    """`f(x) = x * gate(x)`, whose ratio needs no division."""
    return Activation(lambda b, x: x * gate(b, x), lambda b, x: gate(b, x) + x * gate_slope(b, x), gate)


def _squashing(value: Formula, slope: Formula) -> Activation:
    return Activation(value, slope, lambda b, x: value(b, x) / b.stabilize(x, _RATIO_EPSILON))


ACTIVATIONS = {
    "silu": _self_gated(sigmoid, _sigmoid_slope),
    "gelu": _self_gated(_normal_cdf, _normal_density),
    "gelu_tanh": _self_gated(_tanh_cdf, _tanh_density),
    "relu": Activation(lambda b, x: b.xp.where(x < 0, 0.0, x), _step, _step),
    "sigmoid": _squashing(sigmoid, _sigmoid_slope),
    "tanh": _squashing(lambda b, x: b.xp.tanh(x), lambda b, x: 1 - b.xp.tanh(x) ** 2),
}
