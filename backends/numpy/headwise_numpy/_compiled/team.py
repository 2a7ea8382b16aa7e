"""Matrix times vector, shared among threads that stay awake between products.

In a decoding step each product takes less time than waking a thread does, so BLAS leaves the smaller ones to one core,
which cannot draw the memory's whole bandwidth. Here helpers watch a board on which the caller posts each product.
While the caller is back in Python, they read the matrices that came next in the step before into the cache.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.atomics import COUNTERS, add, exchange, idle, read, wait_for
from headwise_numpy._compiled.vectors import array, compiled, intrinsic

# Places on the board. The counters have a cache line each.
_UNCLAIMED, _FINISHED, _DISMISSED, _FRONT, _POSTED, _SINK = range(0, 48, 8)
_MATRIX, _VECTOR, _OUT, _ROWS, _COLUMNS, _STEP, _PIECES, _BOARD_SIZE = range(48, 56)
_PIECE, _GLANCE, _MOST_AHEAD, _LINE = 1 << 15, 1 << 14, 1 << 21, 16  # in weights


def new_board() -> Array:
    return np.zeros(_BOARD_SIZE, np.int64)


def dismiss(board: Array) -> None:
    board[_DISMISSED] = True


def sequence(matrices: Sequence[Array]) -> Array:
    """For each: its address, and where it would start and stop if all were laid end to end."""
    rows = np.zeros((len(matrices), 3), np.int64)
    for index, matrix in enumerate(matrices):
        _enter(rows, index, matrix)
    return rows


@compiled(array(2, "C", "int64", written=True), types.intp, array(2, "C"))
def _enter(rows: Array, index: int, matrix: Array) -> None:
    start = rows[index - 1, 2] if index else 0
    rows[index, 0], rows[index, 1], rows[index, 2] = matrix.ctypes.data, start, start + matrix.size


@intrinsic
def _floats_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@compiled(COUNTERS, types.boolean, fastmath={"reassoc", "contract"})
def _work(board: Array, helping: bool) -> None:
    """Take pieces of the posted product until none is left. The posting stands until every piece is finished.

    Helpers take them from the front, which they have read ahead, and the caller from the back.
    """
    taken = 0
    while read(board, _UNCLAIMED) > 0:
        if add(board, _UNCLAIMED, -1) <= 0:
            return
        taken += 1
        rows, columns = board[_ROWS], board[_COLUMNS]
        matrix = numba.carray(_floats_at(board[_MATRIX]), (rows, columns))
        x, out = numba.carray(_floats_at(board[_VECTOR]), columns), numba.carray(_floats_at(board[_OUT]), rows)
        first = (add(board, _FRONT, 1) if helping else board[_PIECES] - taken) * board[_STEP]
        last = min(first + board[_STEP], rows) - 1
        gap = (last - first) // 4 + 1  # four streams keep more reads in flight than one
        for r0 in range(first, first + gap):
            r1, r2, r3 = min(r0 + gap, last), min(r0 + 2 * gap, last), min(r0 + 3 * gap, last)
            w0, w1, w2, w3 = matrix[r0], matrix[r1], matrix[r2], matrix[r3]
            s0 = s1 = s2 = s3 = np.float32(0)
            for j in range(columns):
                s0, s1, s2, s3 = s0 + w0[j] * x[j], s1 + w1[j] * x[j], s2 + w2[j] * x[j], s3 + w3[j] * x[j]
            out[r0], out[r1], out[r2], out[r3] = s0, s1, s2, s3
        add(board, _FINISHED, 1)


@compiled(COUNTERS, array(2, "C", "int64"), types.intp, types.intp, fastmath={"reassoc"})
def assist(board: Array, expected: Array, rank: int, helpers: int) -> None:
    """Work on whatever is posted, until dismissed. The matrices in `expected` must stay alive till then.

    It reads ahead with real loads, since a processor drops most prefetch hints that come in a burst.
    """
    place = at = 0  # the next piece to read is in this matrix, and starts at this weight of the whole sequence
    turns = 0
    while not read(board, _DISMISSED):
        if read(board, _UNCLAIMED) > 0:
            _work(board, True)
            continue
        coming = read(board, _POSTED)
        if place < coming < len(expected):
            place, at = coming, expected[coming, 1] + rank * _GLANCE
        if not coming <= place < len(expected) or at - expected[coming, 1] > _MOST_AHEAD:
            turns = idle(turns)
            continue
        address, start, stop = expected[place]
        if at >= stop:
            place, at = place + 1, stop + rank * _GLANCE
            continue
        weights = numba.carray(_floats_at(address), stop - start)[at - start :][:_GLANCE]
        gap, total = len(weights) // 4, np.float32(0)
        for j in range(0, gap, _LINE):
            total += weights[j] + weights[j + gap] + weights[j + 2 * gap] + weights[j + 3 * gap]
        board[_SINK] = total > 0  # or the compiler would drop the loads
        at += helpers * _GLANCE


@compiled(COUNTERS, array(2, "C"), array(1, "C"), array(1, "C", written=True))
def multiply(board: Array, matrix: Array, x: Array, out: Array) -> None:
    """Set `out` to `matrix x`. The answer does not depend on who helps, and nobody has to."""
    board[_MATRIX], board[_VECTOR], board[_OUT] = matrix.ctypes.data, x.ctypes.data, out.ctypes.data
    board[_ROWS], board[_COLUMNS] = matrix.shape
    board[_STEP] = 4 * max(_PIECE // 4 // len(x), 1)
    board[_PIECES] = pieces = -(-len(out) // board[_STEP])
    board[_FINISHED] = board[_FRONT] = 0
    exchange(board, _UNCLAIMED, pieces)
    add(board, _POSTED, 1)
    _work(board, False)
    wait_for(board, _FINISHED, pieces)
