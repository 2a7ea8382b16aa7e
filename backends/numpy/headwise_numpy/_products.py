"""Hands products with a weight, of 32 or 16 bits, to the compiled loops."""

import threading
from typing import NamedTuple

import numpy as np

from headwise import ShapeError
from headwise.backend import Array, NarrowWeight
from headwise_numpy import _buffers
from headwise_numpy._loops import loops
from headwise_numpy._threads import Workers

_KINDS = ("float32", "bfloat16", "float16")  # as `_compiled.weights` numbers them
_NO_BIAS = np.zeros((0, 1), np.float32)
_own = threading.local()


class Matrix(NamedTuple):
    """A weight as the loops read it: the bytes of its rows, or with `turned` those of its columns."""

    raw: Array
    kind: int
    turned: bool
    shape: tuple[int, ...]

    @staticmethod
    def of(weight: Array, transposed: bool = False) -> "Matrix":
        """From a `NarrowWeight`, or a float32 matrix with one contiguous axis."""
        narrow = isinstance(weight, NarrowWeight)
        kind, elements = (_KINDS.index(weight.stored_dtype), weight.bits) if narrow else (0, weight)
        elements = elements.T if transposed else elements
        turned = elements.strides[1] != elements.itemsize
        return Matrix((elements.T if turned else elements).view(np.uint8), kind, turned, elements.shape)


def product(workers: Workers, rows: Array, matrix: Matrix, bias: Array | None) -> Array:
    """`rows matrix + bias`. Each row of it is the same whatever the other rows, and whoever helps."""
    linear, (depth, width) = loops("linear"), matrix.shape
    if rows.shape[1] != depth:
        raise ShapeError(f"a product needs {depth} terms in each row, got {rows.shape[1]}")
    out = _buffers.empty((len(rows), width), np.float32)
    counters = np.zeros(linear.LINE * (1 + -(-depth // linear.DEPTH) * -(-width // linear.WIDTH)), np.int64)
    start = _NO_BIAS if bias is None else np.ascontiguousarray(bias, np.float32).reshape(1, width)
    task = (np.require(rows, np.float32, ["C", "A"]), *matrix[:3], start, out, counters)

    def take_part(wait: bool = False) -> None:
        if not hasattr(_own, "scratch"):
            _own.scratch = _buffers.aligned_zeros(linear.SCRATCH)
        linear.take_part(*task, _own.scratch, wait)

    workers.lend(take_part)
    take_part(True)
    return out
