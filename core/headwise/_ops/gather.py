"""Picks elements along one axis by an index that is known on the host."""

import numpy as np
from numpy.typing import NDArray

from headwise._errors import ShapeError
from headwise._op import Signals, Walk
from headwise._ops.layout import LayoutOp
from headwise._tape import Tape
from headwise._transfer import upload_constant
from headwise._value import Value
from headwise.backend import Array, Backend

NOWHERE = -1


class GatherOp(LayoutOp):
    """`y[i] = x[sources[i]]` along `axis`, or zero where the source is `NOWHERE`.

    The array API cannot scatter, so the way back is a gather too: row j of `readers` lists the outputs that read
    `x[j]`, filled up with `NOWHERE`.
    """

    def __init__(self, axis: int, sources: NDArray[np.int64], readers: NDArray[np.int64]) -> None:
        self.axis, self.sources, self.readers = axis, sources, readers

    def forward(self, tape: Tape, x: Array) -> Array:
        return self._take(tape.backend, x, self.sources)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend, axis = walk.backend, self.axis
        picked = self._take(backend, grad, self.readers.ravel())
        if self.readers.shape[1] == 1:
            return (picked,)
        grouped = backend.xp.reshape(picked, (*grad.shape[:axis], *self.readers.shape, *grad.shape[axis + 1 :]))
        return (backend.cast(backend.xp.sum(backend.widen(grouped), axis=axis + 1), grad.dtype),)

    def _take(self, backend: Backend, x: Array, index: NDArray[np.int64]) -> Array:
        axis = self.axis
        if (absent := index == NOWHERE).any():
            index = np.where(absent, x.shape[axis], index)
            x = backend.xp.concat([x, backend.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)], axis=axis)
        return backend.xp.take(x, upload_constant(backend, index, "int64"), axis=axis)


def take(tape: Tape, x: Value, axis: int, index: NDArray[np.int64]) -> Value:
    """The elements at `index`, a 1-D host array, along `axis`. They may repeat, and -1 gives zeros."""
    axis %= x.data.ndim
    if index.ndim != 1 or not NOWHERE <= index.min() <= index.max() < x.shape[axis]:
        raise ShapeError(f"index must be a row of integers from -1 to {x.shape[axis] - 1}, got {index}")
    order = np.argsort(index, kind="stable")[np.count_nonzero(index == NOWHERE) :]
    turns = np.arange(len(order)) - np.searchsorted(index[order], index[order])
    readers = np.full((x.shape[axis], turns.max(initial=0) + 1), NOWHERE)
    readers[index[order], turns] = order
    return tape.apply(None, GatherOp(axis, index, readers), x)
