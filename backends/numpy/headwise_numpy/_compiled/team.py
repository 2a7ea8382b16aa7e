"""Matrix times vector, shared among threads that stay awake between products.

In a decoding step each product takes less time than waking a thread does, so BLAS leaves the smaller ones to one core,
which cannot draw the memory's whole bandwidth. Here helpers watch a board on which the caller posts each product.
While the caller is back in Python, they read the matrices that came next in the step before into the cache.
"""

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.atomics import COUNTERS, add, exchange, idle, read, wait_for
from headwise_numpy._compiled.token import _times_vector
from headwise_numpy._compiled.vectors import array, compiled
from headwise_numpy._compiled.weights import FLOAT32, fetch_one, size_of

# Places on the board. The counters have a cache line each.
_UNCLAIMED, _FINISHED, DISMISSED, _FRONT, _POSTED, _SINK = range(0, 48, 8)
_MATRIX, _KIND, _VECTOR, _OUT, _ROWS, _COLUMNS, _STEP, _PIECES, BOARD_SIZE = range(48, 57)
PIECE, _GLANCE, _MOST_AHEAD, _LINE = 1 << 17, 1 << 16, 1 << 23, 64  # in bytes
_BYTES, _SEQUENCE = array(2, "C", "uint8"), array(2, "C", "int64", written=True)


@compiled(_SEQUENCE, types.intp, _BYTES)
def enter(sequence: Array, index: int, matrix: Array) -> None:
    """Note the matrix's address, and where it would start and stop if all were laid end to end."""
    start = sequence[index - 1, 2] if index else 0
    sequence[index, 0], sequence[index, 1], sequence[index, 2] = matrix.ctypes.data, start, start + matrix.size


@compiled(COUNTERS, types.boolean)
def _work(board: Array, helping: bool) -> None:
    """Take pieces of the posted product until none is left. The posting stands until every piece is finished.

    Helpers take them from the front, which they have read ahead, and the caller from the back.
    """
    taken = 0
    while read(board, _UNCLAIMED) > 0:
        if add(board, _UNCLAIMED, -1) <= 0:
            return
        taken += 1
        first = (add(board, _FRONT, 1) if helping else board[_PIECES] - taken) * board[_STEP]
        stop = min(first + board[_STEP], board[_ROWS])
        _times_vector(board[_MATRIX], board[_KIND], board[_COLUMNS], board[_VECTOR], 0, board[_OUT], first, stop)
        add(board, _FINISHED, 1)


@compiled(COUNTERS, _SEQUENCE, types.intp, types.intp, fastmath={"reassoc"})
def assist(board: Array, expected: Array, rank: int, helpers: int) -> None:
    """Work on whatever is posted, until dismissed. The matrices in `expected` must stay alive till then.

    It reads ahead with real loads, since a processor drops most prefetch hints that come in a burst.
    """
    place = at = 0  # the next piece to read is in this matrix, and starts at this byte of the whole sequence
    turns = 0
    while not read(board, DISMISSED):
        if read(board, _UNCLAIMED) > 0:
            _work(board, True)
            continue
        coming = read(board, _POSTED)
        if place < coming < len(expected):
            place, at = coming, expected[coming, 1] + rank * _GLANCE
        if not coming <= place < len(expected) or at - expected[coming, 1] > _MOST_AHEAD:
            turns = idle(turns)
            continue
        address, start, stop = expected[place, 0], expected[place, 1], expected[place, 2]
        if at >= stop:
            place, at = place + 1, stop + rank * _GLANCE
            continue
        gap, total = min(stop - at, _GLANCE) // 16 * 4, np.float32(0)
        for j in range(address + at - start, address + at - start + gap, _LINE):
            for part in range(4):
                total += fetch_one(j + part * gap, FLOAT32)
        board[_SINK] = total > 0  # or the compiler would drop the loads
        at += helpers * _GLANCE


@compiled(COUNTERS, _BYTES, types.int64, array(1, "C"), array(1, "C", written=True))
def multiply(board: Array, matrix: Array, kind: int, x: Array, out: Array) -> None:
    """Set `out` to `matrix x`. The answer does not depend on who helps, and nobody has to."""
    board[_MATRIX], board[_VECTOR], board[_OUT] = matrix.ctypes.data, x.ctypes.data, out.ctypes.data
    board[_KIND], board[_ROWS], board[_COLUMNS] = kind, len(matrix), matrix.shape[1] // size_of(kind)
    board[_STEP] = 4 * max(PIECE // 4 // matrix.shape[1], 1)
    board[_PIECES] = pieces = -(-len(out) // board[_STEP])
    board[_FINISHED] = board[_FRONT] = 0
    exchange(board, _UNCLAIMED, pieces)
    add(board, _POSTED, 1)
    _work(board, False)
    wait_for(board, _FINISHED, pieces)
