"""The CuPy backend."""

import numpy as np

from headwise.backend import Array
from headwise_cupy._attention import FusedAttention
from headwise_cupy._delta_rule import FusedDeltaRule
from headwise_cupy._elementwise import FusedElementwise
from headwise_cupy._namespace import BFLOAT16


class CupyBackend(FusedAttention, FusedDeltaRule, FusedElementwise):
    """Our own kernels, BLAS for the linear layers, and the shared tiled code for what no kernel covers."""

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        rows = _matrix(x)
        if bias is not None and x.itemsize == weight.itemsize == bias.itemsize == 2:
            # The bias joins the sum as a weight on an input of 1. Added to a rounded product, it would often give
            # exactly 0, and relevance would end there.
            rows, weight, bias = self._with_column(rows, 1), self._with_column(weight, bias), None
        y = self._product(rows, weight.T)
        if bias is not None:
            y += bias
        return self.cast(y, x.dtype).reshape(*x.shape[:-1], -1)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        return self.cast(self._product(_matrix(grad), weight), grad.dtype).reshape(*grad.shape[:-1], -1)

    def linear_weight_backward(self, grad: Array, x: Array) -> Array:
        return self.cast(self._product(_matrix(grad).T, _matrix(x)), grad.dtype)

    def _with_column(self, matrix: Array, column: Array | int) -> Array:
        """`matrix`, then `column`, then zeros up to the multiple of 8 that BLAS is fastest with."""
        count, width = matrix.shape
        wider = self._empty((count, width + 8 - width % 8), matrix.dtype)
        wider[:, :width], wider[:, width:] = matrix, 0
        wider[:, width] = column
        return wider

    def _product(self, a: Array, b: Array) -> Array:
        """`a b`, summed in float32 or better. Only matrices: CuPy's batched product cannot take bfloat16."""
        # cuBLAS has bfloat16 from sm_80, and CuPy does not test it on ROCm.
        has_blas = a.dtype == np.float16 or (a.dtype == BFLOAT16 and self._is_ampere)
        is_dot = a.shape[0] == b.shape[1] == 1  # for which CuPy rounds every term to the operands' dtype
        if is_dot or not has_blas or a.dtype != b.dtype:
            a, b = self.widen(a), self.widen(b)
        with self.guard():
            return a @ b


def _matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
