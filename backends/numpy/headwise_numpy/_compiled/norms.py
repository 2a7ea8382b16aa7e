"""RMSNorm, or with `center` LayerNorm, in one pass over memory. Arrays are (rows, width)."""

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import array, compiled

_IN, _OUT, _ROW = array(2, "C"), array(2, "C", written=True), array(1, "C")
_SUMS = {"reassoc", "contract"}


@compiled(_IN, _ROW, types.float64, types.boolean, _OUT, array(1, "C", written=True), fastmath=_SUMS)
def norm(x: Array, weight: Array, eps: float, center: bool, out: Array, inverse_std: Array) -> None:
    for i in range(len(x)):
        total, squares = 0.0, np.float32(0)
        for j in range(len(weight) if center else 0):
            total += x[i, j]
        mean = np.float32(total / len(weight))
        for j in range(len(weight)):
            out[i, j] = centred = x[i, j] - mean
            squares += centred * centred
        inverse_std[i] = factor = np.float32((squares / len(weight) + eps) ** -0.5)
        for j in range(len(weight)):
            out[i, j] = out[i, j] * factor * weight[j]


@compiled(_IN, _ROW, _ROW, types.boolean, _OUT, fastmath=_SUMS)
def modified_backward(grad: Array, weight: Array, inverse_std: Array, center: bool, out: Array) -> None:
    for i in range(len(grad)):
        total = np.float32(0)
        for j in range(len(weight) if center else 0):
            total += grad[i, j] * weight[j]
        mean, factor = total / np.float32(len(weight)), inverse_std[i]
        for j in range(len(weight)):
            out[i, j] = (grad[i, j] * weight[j] - mean) * factor
