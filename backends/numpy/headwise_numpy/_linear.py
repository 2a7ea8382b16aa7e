"""Linear layers. A `NarrowWeight` gives the results of float32; a bfloat16 array has the other operand rounded too."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise import ShapeError
from headwise.backend import Array, NarrowWeight
from headwise_numpy import _buffers
from headwise_numpy._base import FLOAT32, NOTHING, NumpyBase, kernels_for, packed
from headwise_numpy._namespace import bfloat16, is_bfloat16

_KINDS = {"float32": 0, "bfloat16": 1, "float16": 2}  # as `_compiled.memory` numbers them
_MOST_FUSED = 3
_WIDENED_AT_ONCE = 1 << 19  # weights
_THREADED_ROWS = 128  # from here on, BLAS's work is split among our own threads


def as_stored(weight: Array) -> tuple[Array, int | None]:
    """The array that holds a weight, and its kind if the kernels can read it."""
    if isinstance(weight, NarrowWeight):
        return weight.bits, _KINDS[weight.stored_dtype]
    return weight, 0 if weight.dtype == FLOAT32 else 1 if is_bfloat16(weight.dtype) else None


class LinearKernels(NumpyBase):
    _uses_dot_products: bool | None = None  # until the first bfloat16 matmul

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return self._matmul(x, weight, True, bias)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        return self._matmul(grad, weight, False, None)

    def fused_linear(self, x: Array, weights: Sequence[Array], biases: Sequence[Array | None]) -> Sequence[Array]:
        if (kernels := self._fused_kernels([x], weights)) is None:
            return super().fused_linear(x, weights, biases)
        operand, arguments, outputs = self._operand(kernels, x, weights[0]), [], []
        for weight, bias in zip(weights, biases, strict=True):
            outputs.append(_buffers.empty((*x.shape[:-1], _width(x, weight, True)), FLOAT32))
            start = NOTHING if bias is None else packed(self.widen(bias))
            arguments += [operand, *self._weight(kernels, weight), start, outputs[-1]]
        self._run_several(kernels, True, arguments, x.size * weights[0].shape[0])
        return outputs

    def fused_linear_backward(self, grads: Sequence[Array], weights: Sequence[Array]) -> Array:
        if (kernels := self._fused_kernels(grads, weights)) is None:
            return super().fused_linear_backward(grads, weights)
        out, arguments = _buffers.empty((*grads[0].shape[:-1], weights[0].shape[1]), FLOAT32), []
        for grad, weight in zip(grads, weights, strict=True):
            if (*grad.shape[:-1], _width(grad, weight, False)) != out.shape:
                raise ShapeError(f"each matmul of a sum must give the shape {out.shape}")
            arguments += [self._operand(kernels, grad, weight), *self._weight(kernels, weight), NOTHING, out]
        self._run_several(kernels, False, arguments, out.size * weights[0].shape[0])
        return out

    def _fused_kernels(self, inputs: Sequence[Array], weights: Sequence[Array]) -> Any:
        """The kernels, unless a subclass has a linear layer of its own, or one row makes packing a waste."""
        for weight in weights:
            if weight.dtype != weights[0].dtype or not weight.size:
                return None
        fits = len(weights) <= _MOST_FUSED and inputs[0].size > inputs[0].shape[-1] and self.takes_narrow("bfloat16")
        return kernels_for(*inputs) if fits and as_stored(weights[0])[1] is not None else None

    def _run_several(self, kernels: Any, transposed: bool, arguments: list[Any], work: int) -> None:
        count, board = len(arguments) // 5, self._pool.board(kernels, 8 * work)
        kernels.matmul.multiply_several(board, transposed, count, *arguments, *arguments[:5] * (_MOST_FUSED - count))

    def _matmul(self, x: Array, weight: Array, transposed: bool, bias: Array | None) -> Array:
        """`x W + bias`, or `x W^T + bias`."""
        if is_bfloat16(x.dtype):
            return self._matmul(x.astype(FLOAT32), weight, transposed, bias).astype(x.dtype)
        (stored, kind), kernels, width = as_stored(weight), kernels_for(x), _width(x, weight, transposed)
        if kernels is None or kind is None or not (x.size and width):
            y = self._with_blas(x.reshape(-1, x.shape[-1]), weight, transposed).reshape(*x.shape[:-1], width)
            return y if bias is None else np.add(y, self.widen(bias), out=y)
        out = _buffers.empty((*x.shape[:-1], width), FLOAT32)
        start = NOTHING if bias is None else packed(self.widen(bias))
        board = self._pool.board(kernels, 8 * stored.size + x.size * width)
        if transposed and x.size == x.shape[-1] and stored.flags.c_contiguous:
            operand = self._rounded(kernels, x, False) if is_bfloat16(weight.dtype) else packed(x)
            kernels.single_token.linear(board, operand, stored, kind, start, out)
        elif is_bfloat16(weight.dtype):
            operand = self._operand(kernels, x, weight)
            kernels.matmul.multiply(board, transposed, operand, *self._weight(kernels, weight), start, out)
        else:
            kernels.matmul.multiply(board, transposed, packed(x), stored, kind, start, out)
        return out

    def _operand(self, kernels: Any, x: Array, weight: Array) -> Array:
        return self._rounded(kernels, x, self._in_pairs(kernels)) if is_bfloat16(weight.dtype) else packed(x)

    def _weight(self, kernels: Any, weight: Array) -> tuple[Array, int | None]:
        return (
            (weight, kernels.matmul.PAIRS)
            if is_bfloat16(weight.dtype) and self._in_pairs(kernels)
            else as_stored(weight)
        )

    def _rounded(self, kernels: Any, x: Array, paired: bool) -> Array:
        out = _buffers.empty((*x.shape[:-1], (x.shape[-1] + 1) // 2 if paired else x.shape[-1]), FLOAT32)
        kernels.matmul.round_rows(self._pool.board(kernels, x.size), packed(x), paired, out)
        return out

    def _in_pairs(self, kernels: Any) -> bool:
        """Whether the processor has bfloat16 dot products, and they give what the portable kernel gives."""
        if self._uses_dot_products is None:
            self._uses_dot_products = bool(kernels.matmul.HAS_DOT_PRODUCTS) and self._dot_products_agree(kernels)
        return self._uses_dot_products

    def _dot_products_agree(self, kernels: Any) -> bool:
        x, weight = np.sin(np.arange(2 * 139 * 139, dtype=FLOAT32) ** 2).reshape(2, 139, 139)
        for rows, transposed in ((16, True), (16, False), (139, True)):
            native, portable = np.empty((2, rows, 139), FLOAT32)
            for paired, kind, out in ((True, kernels.matmul.PAIRS, native), (False, _KINDS["bfloat16"], portable)):
                operands = self._rounded(kernels, x[:rows], paired), weight.astype(bfloat16()), kind, NOTHING, out
                kernels.matmul.multiply(self._pool.board(kernels, 0), transposed, *operands)
            if not np.abs(native - portable).max() <= 1e-5 * np.abs(portable).max():
                warnings.warn("this processor's bfloat16 dot products failed a check, and are not used", stacklevel=1)
                return False
        return True

    def _with_blas(self, rows: Array, weight: Array, transposed: bool) -> Array:
        if is_bfloat16(weight.dtype):
            rows = rows.astype(weight.dtype).astype(rows.dtype)
        if weight.size and (is_bfloat16(weight.dtype) or isinstance(weight, NarrowWeight)):
            step = max(_WIDENED_AT_ONCE // weight.shape[1], 1) * max(len(rows) // _THREADED_ROWS, 1)
            parts = [slice(start, start + step) for start in range(0, len(weight), step)]
            if transposed:
                return np.concatenate([rows @ self.widen(weight[part]).T for part in parts], axis=1)
            return sum(rows[:, part] @ self.widen(weight[part]) for part in parts)
        matrix = weight.T if transposed else weight
        if len(rows) < _THREADED_ROWS or rows.size * matrix.shape[1] < 1 << 24:
            return rows @ matrix
        y, step = _buffers.empty((len(rows), matrix.shape[1]), rows.dtype), -(-len(rows) // self.worker_count())

        def work(start: int) -> None:  # BLAS's own threads would spin afterwards, and hold up ours in the next kernel
            np.matmul(rows[start : start + step], matrix, out=y[start : start + step])

        self.run_jobs(work, range(0, len(rows), step))
        return y


def _width(x: Array, weight: Array, transposed: bool) -> int:
    """That of the result."""
    depth, width = weight.shape[::-1] if transposed else weight.shape
    if x.shape[-1] != depth:
        raise ShapeError(f"a matmul needs {depth} terms in each row, got {x.shape[-1]}")
    return width  # type: ignore[no-any-return]
