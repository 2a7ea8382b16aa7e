"""Rows times a weight matrix.

A thread takes some columns, packs their weights into its cache a block at a time, and runs the rows past each block.
Meanwhile it prefetches the block that it will pack next: with few rows, reading the weights takes as long as the
arithmetic, and the two must overlap. A sum's terms are added in the same order whoever helps.
"""

import math
from typing import Any

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled import bfloat16, packing
from headwise_numpy._compiled.bfloat16 import round_row
from headwise_numpy._compiled.memory import BFLOAT16, FLOAT32, address_of, number, put, size_of
from headwise_numpy._compiled.packing import STRIP, pack, word_count
from headwise_numpy._compiled.team import draw, pieces, thread_count
from headwise_numpy._compiled.tile import ROWS, multiply_tile
from headwise_numpy._compiled.vectors import array, compiled, helper, kernel

HAS_DOT_PRODUCTS, PAIRS = bfloat16.HAS_DOT_PRODUCTS, packing.PAIRS
# Terms and columns. A block is long in the direction in which the weights lie together, and fits the second cache.
_DEEP_BLOCK, _WIDE_BLOCK = (768, max(32, STRIP)), (192, 144 + -144 % STRIP)
_MOST_ROWS = 600  # that run past a block before the next is packed
_MANY_ROWS = 96  # with fewer, a narrow piece of a wide block spends too long on reading parts of cache lines
_LEAST_SHARED_ROWS = 24  # fewer do not repay packing a strip again
_EDGE, _PACKED = STRIP, (1 + ROWS) * STRIP  # places in a thread's memory, in floats
_MEMORY = _PACKED + max(map(math.prod, (_DEEP_BLOCK, _WIDE_BLOCK)))
_X, _X_STEP, _WEIGHT, _KIND, _TERMS, _COLUMNS, _K_STEP, _COLUMN_STEP, _BIAS, _OUT, _FIELDS = range(11)  # of a matmul
_MATMUL = (array(2, "C"), array(2, dtype="uint8"), types.int64, array(1, "C"), array(2, "C", written=True))


@helper
def _even_step(size: int, most: int, multiple: int) -> int:
    """The step that cuts `size` into the fewest pieces of about `most` or less, all much alike."""
    count = (size + most - 1) // most
    return (size + count * multiple - 1) // (count * multiple) * multiple


@helper
def _piece(index: int, table: Array, rows: int, most_strips: int, narrows: bool, threads: int) -> Any:
    """A piece's line of `table`, and the first and the stop of its rows and of its columns. Past the last, all are 0.

    If it `narrows`, they do so toward the end, so that threads finish together. The last strips are shared by rows.
    """
    height, left_over = _even_step(rows, _MOST_ROWS, ROWS), 0
    for i in range(len(table)):
        left_over += (rows + height - 1) // height * ((table[i, _COLUMNS] + STRIP - 1) // STRIP)
    for i in range(len(table)):
        across = (table[i, _COLUMNS] + STRIP - 1) // STRIP
        even = _even_step(across, most_strips * threads, threads) // threads
        for top in range(0, rows, height):
            strip, tall = 0, min(height, rows - top)
            while strip < across:
                count = min(max(left_over // (2 * threads), 1) if narrows else even, most_strips, across - strip)
                parts = max(min(threads, tall // _LEAST_SHARED_ROWS), 1) if left_over < threads else 1
                step = (tall + parts * ROWS - 1) // (parts * ROWS) * ROWS
                if index * step < tall:
                    first, right = top + index * step, min((strip + count) * STRIP, table[i, _COLUMNS])
                    return i, first, min(first + step, top + tall), strip * STRIP, right
                index, strip, left_over = index - (tall + step - 1) // step, strip + count, left_over - count
    return 0, 0, 0, 0, 0


@helper
def _block(line: Array, top: int, left: int, right: int, most_depth: int) -> Any:
    """Where a block of weights starts, its depth, and its cache lines as a tile prefetches them."""
    k_step, column_step, size = line[_K_STEP], line[_COLUMN_STEP], size_of(line[_KIND])
    depth, width = min(_even_step(line[_TERMS], most_depth, 32), line[_TERMS] - top), right - left
    count, length, step = (depth, width * size, k_step) if column_step == size else (width, depth * size, column_step)
    source = line[_WEIGHT] + top * k_step + left * column_step
    return source, depth, (source, 0, length + 63, step, source + (count - 1) * step)


@helper
def _run_rows(line: Array, piece: Any, source: int, top: int, depth: int, adds: bool, memory: int, ahead: Any) -> None:
    """A piece's rows times a block. `memory` has a row of zeros, a tile for the edge, and room to pack the block."""
    _, row, stop, left, right = piece
    zeros, edge, kind, out_step = memory, memory + 4 * _EDGE, line[_KIND], 4 * line[_COLUMNS]
    words, size = word_count(depth, kind), size_of(kind)
    tiles_pack = line[_COLUMN_STEP] == size and kind in (FLOAT32, BFLOAT16) and (right - left) % STRIP == 0
    if not tiles_pack:
        pack(source, line[_K_STEP], line[_COLUMN_STEP], kind, depth, right - left, memory + 4 * _PACKED)
    while row < stop:
        count = 4 if stop - row == 8 and not tiles_pack else min(ROWS, stop - row)
        a = (line[_X] + row * line[_X_STEP] + 4 * word_count(top, kind), line[_X_STEP])
        for at in range(left, right, STRIP):
            result = (line[_OUT] + row * out_step + 4 * at, out_step)
            start = result if adds else (line[_BIAS] + 4 * at if line[_BIAS] else zeros, 0)
            whole, b = at + STRIP <= right, memory + 4 * (_PACKED + (at - left) * words)
            given = (start, result) if whole else ((zeros, 0), (edge, 4 * STRIP))
            unpacked = (source + (at - left) * size if tiles_pack else 0, line[_K_STEP])
            ahead = multiply_tile(kind, a, count, b, unpacked, words, given[0], given[1], ahead)
            for i in range(0 if whole else count):
                for j in range(right - at):
                    total = number(start[0] + i * start[1], j) + number(edge, i * STRIP + j)
                    put(result[0] + i * out_step + 4 * j, total)
        row, tiles_pack = row + count, False


@compiled(types.int64, array(2, "C", "int64"), types.int64, types.boolean, array(1, "C", written=True))
def _multiply(team: int, table: Array, rows: int, summed: bool, memory: Array) -> None:
    """Each line of `table` is a matmul. If `summed`, they have one output, and each adds to those before it."""
    is_deep, threads = table[0, _K_STEP] == size_of(table[0, _KIND]), thread_count(team)
    most_depth, most_width = _DEEP_BLOCK if is_deep else _WIDE_BLOCK
    narrows = threads > 1 and (is_deep or rows >= _MANY_ROWS)
    plan = (table[:1] if summed else table, rows, most_width // STRIP, narrows, threads)
    for j in range(STRIP):
        memory[j] = 0
    piece, own = _piece(draw(team), *plan), address_of(memory)
    i, top = piece[0], 0
    while piece[4]:
        line = table[i]
        source, depth, _ = _block(line, top, piece[3], piece[4], most_depth)
        coming, next_i, next_top = piece, i, top + depth
        if next_top == line[_TERMS]:
            next_i, next_top = i + 1, 0
            if not summed or next_i == len(table):
                coming = _piece(draw(team), *plan)
                next_i = coming[0]
        ahead = _block(table[next_i], next_top, coming[3], coming[4], most_depth)[2]
        adds = top > 0 or (summed and i > 0)
        _run_rows(line, piece, source, top, depth, adds, own, ahead if coming[4] else (own, 0, 0, 0, own))
        piece, i, top = coming, next_i, next_top


@compiled(array(1, "C", "int64", written=True), types.boolean, *_MATMUL)
def _enter(line: Array, transposed: bool, x: Array, weight: Array, kind: int, bias: Array, out: Array) -> None:
    line[_X], line[_X_STEP], line[_BIAS], line[_OUT] = address_of(x), x.strides[0], address_of(bias), address_of(out)
    line[_WEIGHT], line[_KIND] = address_of(weight), kind
    line[_TERMS], line[_COLUMNS] = weight.shape[::-1] if transposed else weight.shape
    line[_K_STEP], line[_COLUMN_STEP] = weight.strides[::-1] if transposed else weight.strides


@kernel(types.boolean, *_MATMUL)
def multiply(team: int, transposed: bool, x: Array, weight: Array, kind: int, bias: Array, out: Array) -> None:
    """`out = x W + bias`, or `x W^T + bias` if `transposed`. `bias` may be empty. For the kind PAIRS, x holds pairs."""
    table = np.empty((1, _FIELDS), np.int64)
    _enter(table[0], transposed, x, weight, kind, bias, out)
    _multiply(team, table, len(out), False, np.empty(_MEMORY, np.float32))


@kernel(types.boolean, types.int64, *_MATMUL * 3)
def multiply_several(
    team: int,
    transposed: bool,
    count: int,
    x0: Array, weight0: Array, kind0: int, bias0: Array, out0: Array,
    x1: Array, weight1: Array, kind1: int, bias1: Array, out1: Array,
    x2: Array, weight2: Array, kind2: int, bias2: Array, out2: Array,
) -> None:  # fmt: skip
    """The first `count` of three matmuls with as many rows. Unless `transposed`, they add up in one output."""
    table = np.empty((3, _FIELDS), np.int64)
    _enter(table[0], transposed, x0, weight0, kind0, bias0, out0)
    _enter(table[1], transposed, x1, weight1, kind1, bias1, out1)
    _enter(table[2], transposed, x2, weight2, kind2, bias2, out2)
    _multiply(team, table[:count], len(out0), not transposed, np.empty(_MEMORY, np.float32))


@kernel(array(2, "C"), types.boolean, array(2, "C", written=True))
def round_rows(team: int, x: Array, paired: bool, out: Array) -> None:
    """Round x to bfloat16, as floats or as pairs."""
    step = (1 << 14) // x.shape[1] + 1
    for first in pieces(team, len(x), step):
        for row in range(first, min(first + step, len(x))):
            round_row(address_of(x[row]), x.shape[1], paired, address_of(out[row]))
