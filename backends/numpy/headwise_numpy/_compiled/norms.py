"""RMSNorm, in one pass over memory. Arrays are (rows, width)."""

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import array, compiled

_IN, _OUT = array(2, "C"), array(2, "C", written=True)


@compiled(_IN, array(1, "C"), types.float64, _OUT, array(1, "C", written=True), fastmath={"reassoc", "contract"})
def rms_norm(x: Array, weight: Array, eps: float, out: Array, inverse_std: Array) -> None:
    for i in range(len(x)):
        squares = np.float32(0)
        for j in range(len(weight)):
            squares += x[i, j] * x[i, j]
        inverse_std[i] = factor = np.float32((squares / len(weight) + eps) ** -0.5)
        for j in range(len(weight)):
            out[i, j] = x[i, j] * factor * weight[j]


@compiled(_IN, array(1, "C"), array(1, "C"), _OUT)
def rms_norm_modified_backward(grad: Array, weight: Array, inverse_std: Array, out: Array) -> None:
    for i in range(len(grad)):
        factor = inverse_std[i]
        for j in range(len(weight)):
            out[i, j] = grad[i, j] * weight[j] * factor
