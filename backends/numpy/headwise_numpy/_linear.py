"""Linear layers, whose weights have 32 or 16 bits."""

import numpy as np

from headwise import ShapeError
from headwise.backend import Array, NarrowWeight
from headwise_numpy import _buffers
from headwise_numpy._base import FLOAT32, NOTHING, NumpyBase, kernels_for, packed

_KINDS = {"float32": 0, "bfloat16": 1, "float16": 2}  # as `_compiled.memory` numbers them
_WIDENED_AT_ONCE = 1 << 19  # weights
_THREADED_ROWS = 128  # from here on, BLAS's work is split among our own threads


def as_stored(weight: Array) -> tuple[Array, int | None]:
    """The array that holds a weight, and its kind if the kernels can read it."""
    if isinstance(weight, NarrowWeight):
        return weight.bits, _KINDS[weight.stored_dtype]
    return weight, 0 if weight.dtype == FLOAT32 else None


class LinearKernels(NumpyBase):
    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return self._matmul(x, weight, True, bias)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        return self._matmul(grad, weight, False, None)

    def _matmul(self, x: Array, weight: Array, transposed: bool, bias: Array | None) -> Array:
        """`x W + bias`, or `x W^T + bias`."""
        (stored, kind), kernels = as_stored(weight), kernels_for(x)
        depth, width = stored.shape[::-1] if transposed else stored.shape
        if x.shape[-1] != depth:
            raise ShapeError(f"a matmul needs {depth} terms in each row, got {x.shape[-1]}")
        if kernels is None or kind is None or not (x.size and width):
            y = self._with_blas(x.reshape(-1, depth), weight, transposed).reshape(*x.shape[:-1], width)
            return y if bias is None else np.add(y, bias, out=y)
        out = _buffers.empty((*x.shape[:-1], width), FLOAT32)
        board = self._pool.board(kernels, 8 * stored.size + x.size * width)
        start = NOTHING if bias is None else packed(bias)
        if transposed and x.size == depth and stored.flags.c_contiguous:
            kernels.single_token.linear(board, packed(x), stored, kind, start, out)
        else:
            kernels.matmul.multiply(board, packed(x), stored, transposed, kind, start, out)
        return out

    def _with_blas(self, rows: Array, weight: Array, transposed: bool) -> Array:
        if isinstance(weight, NarrowWeight):
            step = max(_WIDENED_AT_ONCE // weight.shape[1], 1) * max(len(rows) // _THREADED_ROWS, 1)
            parts = [slice(start, start + step) for start in range(0, len(weight), step)]
            if transposed:
                return np.concatenate([rows @ weight[part].T for part in parts], axis=1)
            return sum(rows[:, part] @ weight[part] for part in parts)
        matrix = weight.T if transposed else weight
        if len(rows) < _THREADED_ROWS or rows.size * matrix.shape[1] < 1 << 24:
            return rows @ matrix
        y, step = _buffers.empty((len(rows), matrix.shape[1]), rows.dtype), -(-len(rows) // self.worker_count())

        def work(start: int) -> None:  # BLAS's own threads would spin afterwards, and hold up ours in the next kernel
            np.matmul(rows[start : start + step], matrix, out=y[start : start + step])

        self.run_jobs(work, range(0, len(rows), step))
        return y
