"""Runs a whole decoding step from a table, on as many threads as turn up, with no Python between its kernels.

Each row is an instruction, cut into pieces that are numbered through the whole table. A thread draws the next number,
and waits until as many pieces are finished as the row needs. Rows that do not read one another, such as the products
for q, k and v, need the same count, and so run as one.
"""

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.atomics import COUNTERS, add, read, wait_for
from headwise_numpy._compiled.gates import sigmoid
from headwise_numpy._compiled.token import _attend, _times_vector, number, turn
from headwise_numpy._compiled.vectors import LANES, array, compiled, helper, where_less
from headwise_numpy._compiled.weights import FLOAT32, fetch, prefetch, put, size_of

LINEAR, NORM, ROPE, ADD, ACTIVATION, APPEND, ATTEND = range(7)
SILU, GELU_TANH, SIGMOID, RELU = range(4)
# A row has its code, the number past its last piece, how many pieces it needs, its output, and then its operands.
COLUMNS = 12
# A row of `pasts` has the addresses of the keys and the values, their capacity, the first live token, and the new one.
_DRAWN, _FINISHED, COUNTER_COUNT = 0, 8, 9
_TABLE, _SCORES = array(2, "C", "int64"), array(1, "C", written=True)
_EARLY = 1 << 13  # bytes of its weights that a waiting thread asks for


@helper
def _norm(x: int, weight: int, bias: int, width: int, center: int, eps: float, out: int) -> None:
    mean = squares = np.float32(0)
    for j in range(width if center else 0):
        mean += number(x, j)
    mean = np.float32(mean / width)
    for j in range(width):
        squares += (number(x, j) - mean) * (number(x, j) - mean)
    factor = np.float32((squares / width + eps) ** -0.5)
    for j in range(width):
        y = (number(x, j) - mean) * factor * number(weight, j)
        put(out + 4 * j, y + number(bias, j) if bias else y)


@helper
def _activate(gate: int, up: int, count: int, kind: int, out: int) -> None:
    for at in range(0, 4 * count, 4 * LANES):
        x = fetch(gate + at, FLOAT32)
        if kind == RELU:
            y = where_less(x, 0, 0, x)
        else:  # 1 + tanh(u) = 2 sigmoid(2u)
            y = sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x) if kind == GELU_TANH else x)
            y = y if kind == SIGMOID else x * y
        put(out + at, y * fetch(up + at, FLOAT32) if up else y)


@compiled(array(1, "C", "int64"), types.float64, _TABLE, types.int64, _SCORES, fastmath={"reassoc", "contract"})
def _do(row: Array, constant: float, pasts: Array, piece: int, scores: Array) -> None:
    code, out, a, b, c, d, e, f, g = row[0], row[3], row[4], row[5], row[6], row[7], row[8], row[9], row[10]
    if code == LINEAR:  # x, the weight, the bias, its kind, rows, columns, and the rows of a piece
        _times_vector(b, d, f, a, c, out, piece * g, min(piece * g + g, e))
    elif code == NORM:  # x, the weight, the bias, rows, their width, and whether to centre them
        for at in range(0, 4 * d * e, 4 * e):
            _norm(a + at, b, c, e, f, constant, out + at)
    elif code == ROPE:  # x, cos, sin, heads, their width, pairs, and whether they are interleaved
        for at in range(0, 4 * d * e, 4 * e):
            turn(a + at, b, c, e, f, g, out + at)
    elif code == ADD:  # two terms, or one and the constant; and their length
        for j in range(c):
            put(out + 4 * j, number(a, j) + (number(b, j) if b else np.float32(constant)))
    elif code == ACTIVATION:  # its input, what to multiply by, their length, and its kind
        _activate(a, b, c, d, out)
    elif code == APPEND:  # the new rows, the past, 0 for keys or 1 for values, heads, and their width
        for h in range(d):
            for j in range(e):
                put(pasts[b, c] + 4 * ((h * pasts[b, 2] + pasts[b, 4]) * e + j), number(a, h * e + j))
    else:  # q, the past, query heads for each of its heads, and the widths of keys and values
        first, count = piece // c * pasts[b, 2] + pasts[b, 3], pasts[b, 4] + 1 - pasts[b, 3]
        keys, values = pasts[b, 0] + 4 * first * d, pasts[b, 1] + 4 * first * e
        _attend(a + 4 * piece * d, keys, values, count, d, e, constant, out + 4 * piece * e, scores)


@compiled(_TABLE, array(1, "C", "float64"), _TABLE, COUNTERS, _SCORES, types.boolean)
def take_part(table: Array, constants: Array, pasts: Array, counters: Array, scores: Array, wait: bool) -> None:
    """With `wait`, it returns only when all is done.

    An activation's vectors have room up to a multiple of LANES. `scores` is the thread's, LANES longer than any past.
    """
    index, pieces = 0, table[-1, 1]
    while True:
        drawn = add(counters, _DRAWN, 1)
        if drawn >= pieces:
            break
        while drawn >= table[index, 1]:
            index += 1
        row, piece = table[index], drawn - (table[index - 1, 1] if index else 0)
        if row[0] == LINEAR and read(counters, _FINISHED) < row[2]:
            for at in range(0, _EARLY, 64):
                prefetch(row[5] + piece * row[10] * row[9] * size_of(row[7]) + at)
        wait_for(counters, _FINISHED, row[2])
        _do(row, constants[index], pasts, piece, scores)
        add(counters, _FINISHED, 1)
    if wait:
        wait_for(counters, _FINISHED, pieces)
