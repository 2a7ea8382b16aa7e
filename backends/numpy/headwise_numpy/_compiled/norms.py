"""RMSNorm, or with `center` LayerNorm, in one pass over memory. Arrays are (rows, width)."""

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.memory import address_of, number, put
from headwise_numpy._compiled.team import pieces
from headwise_numpy._compiled.vectors import array, compiled, kernel

_IN, _OUT, _ROW, _WORD = array(2, "C"), array(2, "C", written=True), array(1, "C"), types.int64
_SUMS = {"reassoc", "contract"}
_PIECE = 1 << 13  # elements


@compiled(*[_WORD] * 4, types.boolean, types.float64, _WORD, returns=types.float32, fastmath=_SUMS)
def norm_row(x: int, weight: int, bias: int, width: int, center: bool, eps: float, out: int) -> float:
    """Returns 1 / the standard deviation. Vectors are addresses, and a `bias` of 0 stands for none."""
    total, squares = 0.0, np.float32(0)
    for j in range(width if center else 0):
        total += number(x, j)
    mean = np.float32(total / width)
    for j in range(width):
        centered = number(x, j) - mean
        put(out + 4 * j, centered)
        squares += centered * centered
    factor = np.float32((squares / width + eps) ** -0.5)
    for j in range(width):
        put(out + 4 * j, number(out, j) * factor * number(weight, j))
    for j in range(width if bias else 0):
        put(out + 4 * j, number(out, j) + number(bias, j))
    return factor  # type: ignore[return-value]


@kernel(_IN, _ROW, _ROW, types.float64, types.boolean, _OUT, array(1, "C", written=True))
def forward(
    team: int, x: Array, weight: Array, bias: Array, eps: float, center: bool, out: Array, inverse_std: Array
) -> None:
    step, parameters = _PIECE // len(weight) + 1, (address_of(weight), address_of(bias))
    for first in pieces(team, len(x), step):
        for i in range(first, min(first + step, len(x))):
            inverse_std[i] = norm_row(address_of(x[i]), *parameters, len(weight), center, eps, address_of(out[i]))


@kernel(_IN, _ROW, _ROW, types.boolean, _OUT, fastmath=_SUMS)
def modified_backward(team: int, grad: Array, weight: Array, inverse_std: Array, center: bool, out: Array) -> None:
    step = _PIECE // len(weight) + 1
    for first in pieces(team, len(grad), step):
        for i in range(first, min(first + step, len(grad))):
            total = np.float32(0)
            for j in range(len(weight) if center else 0):
                total += grad[i, j] * weight[j]
            mean, factor = total / np.float32(len(weight)), inverse_std[i]
            for j in range(len(weight)):
                out[i, j] = (grad[i, j] * weight[j] - mean) * factor
