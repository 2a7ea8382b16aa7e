"""Runs a whole decoding step from a table, on as many threads as turn up, with no Python between its kernels.

Each row is an instruction, cut into pieces that are numbered through the whole table. A thread draws the next number,
and waits until as many pieces are finished as the row needs. Rows that do not read one another, such as the matmuls
for q, k and v, need the same count, and so run as one.
"""

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.activations import activate
from headwise_numpy._compiled.bfloat16 import round_row
from headwise_numpy._compiled.memory import fetch_one, number, prefetch, put, size_of
from headwise_numpy._compiled.norms import norm_row
from headwise_numpy._compiled.rope import rotate
from headwise_numpy._compiled.single_token import attend, times_vector
from headwise_numpy._compiled.team import FINISHED, JOINED, add, pieces, read, wait_until
from headwise_numpy._compiled.vectors import LANES, array, compiled, kernel

LINEAR, NORM, ROPE, ADD, ACTIVATION, APPEND, ATTEND, ROUND, WIDEN = range(9)
# A row has its code, the number past its last piece, how many pieces it needs, its output, and then its operands.
COLUMNS = 12
# A row of `pasts` has the addresses of the keys and the values, their capacity, the first live token, and the new one.
_TABLE, _SCORES = array(2, "C", "int64"), array(1, "C", written=True)
_EARLY = 1 << 13  # bytes of its weights that a waiting thread asks for
_MOST_THREADS = 8  # a few cores draw all the bandwidth that there is


@compiled(array(1, "C", "int64"), types.float64, _TABLE, types.int64, _SCORES)
def _do(row: Array, constant: float, pasts: Array, piece: int, scores: Array) -> None:
    code, out, a, b, c, d, e, f, g = row[0], row[3], row[4], row[5], row[6], row[7], row[8], row[9], row[10]
    if code == LINEAR:  # x, the weight, the bias, its kind, rows, columns, and the rows of a piece
        times_vector(b, d, f, a, c, out, piece * g, min(piece * g + g, e))
    elif code == NORM:  # x, the weight, the bias, rows, their width, and whether to center them
        for at in range(0, 4 * d * e, 4 * e):
            norm_row(a + at, b, c, e, f != 0, constant, out + at)
    elif code == ROPE:  # x, cos, sin, heads, their width, pairs, and whether they are interleaved
        for at in range(0, 4 * d * e, 4 * e):
            rotate(a + at, b, c, e, f, g != 0, 1, out + at)
    elif code == ADD:  # two terms, or one and the constant; and their length
        for j in range(c):
            put(out + 4 * j, number(a, j) + (number(b, j) if b else np.float32(constant)))
    elif code == ACTIVATION:  # its input, what to multiply by, their length, and its kind
        activate(d, c, a, b, 0, out, 0)
    elif code == ROUND:  # a vector, and its length
        round_row(a, b, False, out)
    elif code == WIDEN:  # a weight, its length, and its kind
        for j in range(b):
            put(out + 4 * j, fetch_one(a + j * size_of(c), c))
    elif code == APPEND:  # the new rows, the past, 0 for keys or 1 for values, heads, and their width
        for h in range(d):
            for j in range(e):
                put(pasts[b, c] + 4 * ((h * pasts[b, 2] + pasts[b, 4]) * e + j), number(a, h * e + j))
    else:  # q, the past, query heads for each of its heads, and the widths of keys and values
        first, count = piece // c * pasts[b, 2] + pasts[b, 3], pasts[b, 4] + 1 - pasts[b, 3]
        keys, values = pasts[b, 0] + 4 * first * d, pasts[b, 1] + 4 * first * e
        attend(a + 4 * piece * d, keys, values, count, d, e, constant, out + 4 * piece * e, scores)


@kernel(_TABLE, array(1, "C", "float64"), _TABLE, types.int64)
def run(team: int, table: Array, constants: Array, pasts: Array, longest: int) -> None:
    """`longest` is the most keys in a past. An activation's vectors have room up to a multiple of LANES."""
    scores, index = np.empty(longest + LANES, np.float32), 0
    if add(team + JOINED, 1) >= _MOST_THREADS:
        return
    for drawn in pieces(team, table[-1, 1], 1):
        while drawn >= table[index, 1]:
            index += 1
        row, piece = table[index], drawn - (table[index - 1, 1] if index else 0)
        if row[0] == LINEAR and read(team + FINISHED) < row[2]:
            for at in range(0, _EARLY, 64):
                prefetch(row[5] + piece * row[10] * row[9] * size_of(row[7]) + at)
        wait_until(team + FINISHED, row[2])
        _do(row, constants[index], pasts, piece, scores)
        add(team + FINISHED, 1)
