"""Kernels that make several passes over their data. Each writes into arrays that it is given, to stay in the cache."""

import numpy as np

from headwise.backend import Array


def _one_plus_exp_minus(x: Array, out: Array) -> Array:
    """`1 / sigmoid(x)`. Overflow is harmless: dividing by infinity gives the right zero."""
    np.negative(x, out=out)
    with np.errstate(over="ignore"):
        np.exp(out, out=out)
    out += 1
    return out


def silu_gate(gate: Array, up: Array, out: Array) -> None:
    np.divide(gate, _one_plus_exp_minus(gate, out), out=out)
    out *= up


def silu_gate_modified_backward(grad: Array, gate: Array, up: Array, d_gate: Array, d_up: Array) -> None:
    np.divide(grad, _one_plus_exp_minus(gate, d_up), out=d_up)
    d_up *= 0.5
    np.multiply(d_up, up, out=d_gate)
    d_up *= gate


def rope(x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    pairs = cos.shape[-1]
    width = 2 * pairs
    first, second = (
        (np.s_[..., 0:width:2], np.s_[..., 1:width:2]) if interleaved else (np.s_[..., :pairs], np.s_[..., pairs:width])
    )
    a, b = x[first], x[second]
    np.subtract(a * cos, b * sin, out=out[first])
    np.add(a * sin, b * cos, out=out[second])
