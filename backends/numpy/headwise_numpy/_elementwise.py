"""Norms, RoPE and activations. What the compiled kernels do not cover takes the plain formulas."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headwise.backend import Array, Backend
from headwise_numpy import _buffers
from headwise_numpy._base import FLOAT32, NOTHING, NumpyBase, kernels_for, packed

ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3, "sigmoid": 4}  # as `_compiled.activations` numbers them
_CHUNK = 1 << 16  # elements of each array in one job: a handful of such chunks fit in a core's cache


class ElementwiseKernels(NumpyBase):
    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        weight, shift = self.widen(weight), NOTHING if bias is None else self.widen(bias)
        kernels = kernels_for(x, weight, shift)
        if kernels is None or weight.shape != x.shape[-1:] or not x.size:
            return super().norm(x, weight, bias, eps, center)
        y, inverse_std = _buffers.empty(x.shape, FLOAT32), np.empty((*x.shape[:-1], 1), FLOAT32)
        board = self._pool.board(kernels, x.size)
        kernels.norms.forward(board, packed(x), packed(weight), packed(shift), eps, center, y, inverse_std)
        return y, inverse_std

    def norm_modified_backward(self, grad: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        weight = self.widen(weight)
        kernels, fits = kernels_for(grad, weight, inverse_std), (*inverse_std.shape[:-1], *weight.shape) == grad.shape
        if kernels is None or not fits or not grad.size:
            return super().norm_modified_backward(grad, weight, inverse_std, center)
        d_x, board = _buffers.empty(grad.shape, FLOAT32), self._pool.board(kernels, grad.size)
        kernels.norms.modified_backward(board, packed(grad), packed(weight), packed(inverse_std), center, d_x)
        return d_x

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        if (kernels := _rope_kernels(x, cos, sin)) is None:
            return super().rope(x, cos, sin, interleaved)
        return self._rotate(kernels, x, cos, sin, interleaved, 1.0)

    def rope_backward(self, grad: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        if (kernels := _rope_kernels(grad, cos, sin)) is None or type(self).rope is not ElementwiseKernels.rope:
            return super().rope_backward(grad, cos, sin, interleaved)
        return self._rotate(kernels, grad, cos, sin, interleaved, -1.0)

    def _rotate(self, kernels: Any, x: Array, cos: Array, sin: Array, interleaved: bool, sign: float) -> Array:
        x = x if x.strides[3] == 4 and x.flags.aligned else x.copy()
        out, board = _buffers.empty_heads(x.shape, x.strides[1] < x.strides[2]), self._pool.board(kernels, x.size)
        kernels.rope.forward(board, x, packed(cos), packed(sin), interleaved, sign, out)
        return out

    def activation(self, x: Array, kind: str) -> Array:
        if kind in ACTIVATIONS and (kernels := kernels_for(x)):
            return self._activate(kernels, kind, x)[0]
        return self._in_chunks(lambda x: Backend.activation(self, x, kind), x)

    def activation_backward(self, grad: Array, x: Array, kind: str, modified: bool) -> Array:
        if modified and _has_ratio(kind) and grad.shape == x.shape and (kernels := kernels_for(grad, x)):
            return self._activate(kernels, kind, x, grad=grad)[0]
        return self._in_chunks(lambda grad, x: Backend.activation_backward(self, grad, x, kind, modified), grad, x)

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        if kind in ACTIVATIONS and gate.shape == up.shape and (kernels := kernels_for(gate, up)):
            return self._activate(kernels, kind, gate, up)[0]
        return super().gated_activation(gate, up, kind)

    def gated_activation_backward(
        self, grad: Array, gate: Array, up: Array, kind: str, modified: bool
    ) -> tuple[Array, Array]:
        alike = grad.shape == gate.shape == up.shape
        if modified and _has_ratio(kind) and alike and (kernels := kernels_for(grad, gate, up)):
            return self._activate(kernels, kind, gate, up, grad)
        return super().gated_activation_backward(grad, gate, up, kind, modified)

    def _activate(
        self, kernels: Any, kind: str, x: Array, up: Array = NOTHING, grad: Array = NOTHING
    ) -> tuple[Array, Array]:
        out = _buffers.empty(x.shape, FLOAT32)
        d_up = NOTHING if up is NOTHING or grad is NOTHING else _buffers.empty(x.shape, FLOAT32)
        board = self._pool.board(kernels, 8 * x.size)
        kernels.activations.apply(board, ACTIVATIONS[kind], packed(x), packed(up), packed(grad), out, d_up)
        return out, d_up

    def _in_chunks(self, formula: Callable[..., Array], *inputs: Array) -> Array:
        """`formula(*inputs)` for arrays of one shape, a piece at a time, so that its steps stay in the cache."""
        if inputs[0].size <= _CHUNK:
            return formula(*inputs)
        out = _buffers.empty(inputs[0].shape, inputs[0].dtype)
        target, *sources = (array.reshape(-1) for array in (out, *inputs))

        def work(at: int) -> None:
            target[at : at + _CHUNK] = formula(*(source[at : at + _CHUNK] for source in sources))

        self.run_jobs(work, range(0, out.size, _CHUNK))
        return out


def _has_ratio(kind: str) -> bool:
    return kind in ACTIVATIONS and kind != "sigmoid"


def _rope_kernels(x: Array, cos: Array, sin: Array) -> Any:
    """They take (N, H, L, D), with one table for all heads."""
    if x.ndim != 4 or cos.shape != sin.shape or not x.size or not 0 < 2 * cos.shape[-1] <= x.shape[3]:
        return None
    batch, _, length, _ = x.shape
    return kernels_for(x, cos, sin) if cos.shape[:-1] in ((length,), (1, 1, length), (batch, 1, length)) else None
