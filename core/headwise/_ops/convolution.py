"""A short convolution along the tokens, with one filter for each channel."""

import numpy as np
from numpy.typing import NDArray

from headwise._op import Op, Signals, Walk
from headwise._ops.layout import LayoutOp
from headwise._tape import Tape
from headwise._transfer import upload_constant
from headwise.backend import Array, Backend


class ConvolutionOp(Op):
    """`y_t = sum_j weight[:, j] * x_{t + j}`, from (N, W - 1 + L, C) to (N, L, C)."""

    linear = True

    def forward(self, tape: Tape, x: Array, weight: Array) -> Array:
        backend = tape.backend
        self.taps = backend.xp.stack(backend.xp.unstack(backend.widen(weight), axis=1))  # (W, C), each row packed
        self.x = x if tape.keeps_everything else None
        return backend.cast(_slide(backend.widen(x), self.taps), x.dtype)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend, xp, (wants_x, wants_weight) = walk.backend, walk.backend.xp, walk.wants
        wide, width, d_x, d_weight = backend.widen(grad), self.taps.shape[0], None, None
        if wants_x:
            margin = backend.zeros((grad.shape[0], width - 1, grad.shape[2]), wide.dtype)
            d_x = backend.cast(
                _slide(xp.concat([margin, wide, margin], axis=1), xp.flip(self.taps, axis=0)), grad.dtype
            )
        if wants_weight:
            x, length = backend.widen(self.x), grad.shape[1]
            sums = [xp.sum(wide * x[:, j : j + length, :], axis=(0, 1)) for j in range(width)]
            d_weight = backend.cast(xp.stack(sums, axis=1), grad.dtype)
        return d_x, d_weight


def _slide(x: Array, taps: Array) -> Array:
    length = x.shape[1] - taps.shape[0] + 1
    y = x[:, :length, :] * taps[0, :]
    for j in range(1, taps.shape[0]):
        y = y + x[:, j : j + length, :] * taps[j, :]
    return y


class ReorderOp(LayoutOp):
    """Permutes the tokens of each row of (N, L, C): token t of the result is token `order[n, t]`."""

    def __init__(self, order: NDArray[np.int64]) -> None:
        self.order = order

    def forward(self, tape: Tape, x: Array) -> Array:
        return _take_tokens(tape.backend, x, self.order)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (_take_tokens(walk.backend, grad, np.argsort(self.order, axis=1)),)


def _take_tokens(backend: Backend, x: Array, order: NDArray[np.int64]) -> Array:
    xp, (batch, length) = backend.xp, order.shape
    rows = upload_constant(backend, (order + length * np.arange(batch)[:, None]).ravel(), "int64")
    return xp.reshape(xp.take(xp.reshape(x, (batch * length, -1)), rows, axis=0), tuple(x.shape))
