"""Matrix times vector, shared among threads that stay awake between products.

In a decoding step each product takes less time than waking a thread does, so BLAS leaves the smaller ones to one core,
which cannot draw the memory's whole bandwidth. Here helpers watch a board on which the caller posts each product.
While the caller is back in Python, they fetch the matrix that came next the last time round into the cache.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headwise.backend import Array
from headwise_numpy._compiled.vectors import array, compiled, intrinsic

# Places on the board. The counters have a cache line each, and the table of successors fills the rest.
_UNCLAIMED, _FINISHED, _DISMISSED = 0, 8, 16
_MATRIX, _VECTOR, _OUT, _ROWS, _COLUMNS, _STEP, _PIECES, _NEXT, _NEXT_BYTES, _TABLE = range(24, 34)
_SLOTS = 8191
_PIECE = 1 << 15  # weights
_MOST_AHEAD = 1 << 22  # bytes
_BOARD = array(1, "C", "int64", written=True)


def new_board() -> Array:
    return np.zeros(_TABLE + 2 * _SLOTS, np.int64)


def set_dismissed(board: Array, dismissed: bool) -> None:
    board[_DISMISSED], board[_UNCLAIMED] = dismissed, 0


def _place(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    board = context.make_array(signature.args[0])(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], board, values[1:2])


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, board: Any, place: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, _place(context, builder, signature, values), values[2], "seq_cst")

        return types.int64(board, types.intp, types.int64), generate

    return change


_add, _exchange = _atomic("add"), _atomic("xchg")  # each returns the old value


@intrinsic
def _read(_: Any, board: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_place(context, builder, signature, values), "acquire", 8, typ=ir.IntType(64))

    return types.int64(board, types.intp), generate


@intrinsic
def _floats_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """A hint that cannot fault, so the address may be out of date."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        number, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(values[0], pointer), number(0), number(2), number(1)])

    return types.void(types.int64), generate


@compiled(_BOARD, fastmath={"reassoc", "contract"})
def _work(board: Array) -> None:
    """Take pieces of the posted product until none is left. The posting stands until every piece is finished."""
    while _read(board, _UNCLAIMED) > 0:
        left = _add(board, _UNCLAIMED, -1)
        if left <= 0:
            return
        rows, columns = board[_ROWS], board[_COLUMNS]
        matrix = numba.carray(_floats_at(board[_MATRIX]), (rows, columns))
        x, out = numba.carray(_floats_at(board[_VECTOR]), columns), numba.carray(_floats_at(board[_OUT]), rows)
        first = (board[_PIECES] - left) * board[_STEP]
        last = min(first + board[_STEP], rows) - 1
        gap = (last - first) // 4 + 1  # four streams keep more reads in flight than one
        for r0 in range(first, first + gap):
            r1, r2, r3 = min(r0 + gap, last), min(r0 + 2 * gap, last), min(r0 + 3 * gap, last)
            w0, w1, w2, w3 = matrix[r0], matrix[r1], matrix[r2], matrix[r3]
            s0 = s1 = s2 = s3 = np.float32(0)
            for j in range(columns):
                s0, s1, s2, s3 = s0 + w0[j] * x[j], s1 + w1[j] * x[j], s2 + w2[j] * x[j], s3 + w3[j] * x[j]
            out[r0], out[r1], out[r2], out[r3] = s0, s1, s2, s3
        _add(board, _FINISHED, 1)


@compiled(_BOARD, types.intp, types.intp)
def assist(board: Array, rank: int, helpers: int) -> None:
    """Work on whatever is posted, until dismissed."""
    at = end = 0
    while not _read(board, _DISMISSED):
        if _read(board, _UNCLAIMED) > 0:
            share = board[_NEXT_BYTES] // helpers
            at = board[_NEXT] + rank * share
            end = at + share
            _work(board)
        elif at < end:
            for line in range(16):
                _prefetch(at + 64 * line)
            at += 64 * 16


@compiled(_BOARD, array(2, "C"), array(1, "C"), array(1, "C", written=True))
def multiply(board: Array, matrix: Array, x: Array, out: Array) -> None:
    """Set `out` to `matrix x`. The answer does not depend on who helps, and nobody has to."""
    before = _TABLE + 2 * (board[_MATRIX] // 64 % _SLOTS)
    board[_MATRIX], board[_VECTOR], board[_OUT] = matrix.ctypes.data, x.ctypes.data, out.ctypes.data
    board[before], board[before + 1] = board[_MATRIX], min(matrix.nbytes, _MOST_AHEAD)
    own = _TABLE + 2 * (board[_MATRIX] // 64 % _SLOTS)
    board[_NEXT], board[_NEXT_BYTES] = board[own], board[own + 1]
    board[_ROWS], board[_COLUMNS] = matrix.shape
    board[_STEP] = 4 * max(_PIECE // 4 // len(x), 1)
    board[_PIECES] = pieces = -(-len(out) // board[_STEP])
    board[_FINISHED] = 0
    _exchange(board, _UNCLAIMED, pieces)
    _work(board)
    while _read(board, _FINISHED) < pieces:
        pass
