"""Rows times a weight matrix.

A thread takes some columns, packs their weights into its cache a block at a time, and runs the rows past each block.
Meanwhile it prefetches the block that it will pack next: with few rows, reading the weights takes as long as the
arithmetic, and the two must overlap. A sum's terms are added in the same order whoever helps.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headwise.backend import Array
from headwise_numpy._compiled import bfloat16
from headwise_numpy._compiled.bfloat16 import HAS_DOT_PRODUCTS, round_row
from headwise_numpy._compiled.memory import address_of, hint, number, pointer, put, size_of
from headwise_numpy._compiled.packing import PAIRS, STRIP, joined, pack, word_count
from headwise_numpy._compiled.team import draw, pieces, thread_count
from headwise_numpy._compiled.vectors import array, helper, intrinsic, kernel

_ROWS = 6  # of a tile, whose sums then take 24 of the 32 registers of AVX-512, or 12 of the 16 of AVX2
_UNROLLED = 64 // STRIP  # terms between two prefetches
# Terms and columns. A block is long in the direction in which the weights lie together, and fits the second cache.
_DEEP_BLOCK, _WIDE_BLOCK = (768, 64), (288, 192)
_MOST_ROWS = 600  # that run past a block before the next is packed
_MANY_ROWS = 96  # with fewer, a narrow piece of a wide block spends too long on reading parts of cache lines
_LEAST_SHARED_ROWS = 24  # fewer do not repay packing a strip again
_VECTOR, _WORD = ir.VectorType(ir.FloatType(), STRIP), ir.IntType(64)
_PLACE, _AHEAD = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 5)


def _multiply_add(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{STRIP}f32"), [a, b, sums])


def _add_pairs(builder: Any, *vectors: Any) -> Any:
    orders = [ir.VectorType(ir.IntType(32), 16)([*range(at, at + 16)]) for at in range(0, STRIP, 16)]
    registers = ([builder.shuffle_vector(x, x, order) for x in vectors] for order in orders)
    return joined(builder, [bfloat16.dot_product(builder, *operands) for operands in registers])


def _tiler(height: int, accumulate: Any) -> Any:
    @intrinsic
    def tile(_: Any, a: Any, rows: Any, b: Any, depth: Any, start: Any, out: Any, ahead: Any) -> Any:
        """`out = start + a b`, for up to `height` rows and a packed strip. A matrix is an address and its rows' step.

        `ahead` is what is left to prefetch: a row, an offset in it, the rows' length and step, and the last row. The
        tile returns what it has left of that.
        """

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            a, rows, b, depth, start, out, ahead = values
            last = builder.sub(rows, _WORD(1))  # past the end, the last row is worked out and stored again
            numbers = [builder.select(builder.icmp_signed("<", _WORD(i), last), _WORD(i), last) for i in range(height)]

            def each_row(matrix: Any) -> list[Any]:
                first, step = cgutils.unpack_tuple(builder, matrix)
                return [builder.add(first, builder.mul(number, step)) for number in numbers]

            def add_term(k: Any) -> None:
                weights = builder.load(builder.gep(pointer(builder, b, _VECTOR), [k]), align=4)
                for total, row in zip(sums, factors, strict=True):
                    one = builder.insert_element(_VECTOR(None), builder.load(builder.gep(row, [k])), _WORD(0))
                    spread = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), STRIP)(None))
                    builder.store(accumulate(builder, spread, weights, builder.load(total)), total)

            sums = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in numbers]
            factors = [pointer(builder, row, ir.FloatType()) for row in each_row(a)]
            for row in each_row(out):
                for offset in (*range(0, 4 * STRIP, 64), 4 * STRIP - 1):
                    hint(builder, builder.add(row, _WORD(offset)), 1)
            left, whole = cgutils.alloca_once_value(builder, ahead), builder.and_(depth, _WORD(-_UNROLLED))
            with cgutils.for_range_slice(builder, _WORD(0), whole, _WORD(_UNROLLED)) as (k, _):
                builder.store(_prefetch_line(builder, builder.load(left)), left)
                for i in range(_UNROLLED):
                    add_term(builder.add(k, _WORD(i)))
            with cgutils.for_range_slice(builder, whole, depth, _WORD(1)) as (k, _):
                add_term(k)
            before = [builder.load(pointer(builder, row, _VECTOR), align=4) for row in each_row(start)]
            results = [builder.fadd(first, builder.load(total)) for first, total in zip(before, sums, strict=True)]
            for result, row in zip(results, each_row(out), strict=True):
                builder.store(result, pointer(builder, row, _VECTOR), align=4)
            return builder.load(left)

        return _AHEAD(_PLACE, types.int64, types.int64, types.int64, _PLACE, _PLACE, _AHEAD), generate

    return tile


def _prefetch_line(builder: Any, ahead: Any) -> Any:
    row, offset, length, step, last = cgutils.unpack_tuple(builder, ahead)
    hint(builder, builder.add(row, offset), 2)
    offset = builder.add(offset, _WORD(64))
    goes_on, below = builder.icmp_signed("<", offset, length), builder.add(row, step)
    row = builder.select(goes_on, row, builder.select(builder.icmp_signed("<", below, last), below, last))
    return builder.insert_value(builder.insert_value(ahead, row, 0), builder.select(goes_on, offset, _WORD(0)), 1)


_six_rows, _four_rows = (_tiler(height, _multiply_add) for height in (_ROWS, 4))
_six_rows_of_pairs, _four_rows_of_pairs = (
    _tiler(height, _add_pairs if HAS_DOT_PRODUCTS else _multiply_add) for height in (_ROWS, 4)
)


@helper
def _tile(pairs: bool, a: Any, rows: int, b: int, depth: int, start: Any, out: Any, ahead: Any) -> Any:
    if HAS_DOT_PRODUCTS and pairs:
        if rows > 4:
            return _six_rows_of_pairs(a, rows, b, depth, start, out, ahead)
        return _four_rows_of_pairs(a, rows, b, depth, start, out, ahead)
    if rows > 4:
        return _six_rows(a, rows, b, depth, start, out, ahead)
    return _four_rows(a, rows, b, depth, start, out, ahead)


@helper
def _even_step(size: int, most: int, multiple: int) -> int:
    """The step that cuts `size` into the fewest pieces of about `most` or less, all much alike."""
    count = (size + most - 1) // most
    return (size + count * multiple - 1) // (count * multiple) * multiple


@helper
def _piece(index: int, rows: int, columns: int, height: int, most_strips: int, narrows: bool, threads: int) -> Any:
    """The first and the stop of a piece's rows and of its columns. Past the last piece there are no columns.

    If it `narrows`, they do so toward the end, so that threads finish together. The last strips are shared by rows.
    """
    across = (columns + STRIP - 1) // STRIP
    total, done = (rows + height - 1) // height * across, 0
    while done < total:
        top, strip, left_over = done // across * height, done % across, total - done
        even = _even_step(across, most_strips * threads, threads) // threads
        count = min(max(left_over // (2 * threads), 1) if narrows else even, most_strips, across - strip)
        tall = min(height, rows - top)
        parts = max(min(threads, tall // _LEAST_SHARED_ROWS), 1) if left_over < threads else 1
        step = (tall + parts * _ROWS - 1) // (parts * _ROWS) * _ROWS
        if index * step < tall:
            first = top + index * step
            return first, min(first + step, top + tall), strip * STRIP, min((strip + count) * STRIP, columns)
        index, done = index - (tall + step - 1) // step, done + count
    return 0, 0, 0, 0


@helper
def _lines(source: int, k_step: int, column_step: int, size: int, depth: int, width: int) -> Any:
    """A block of weights, as a tile prefetches it."""
    count, length, step = (depth, width * size, k_step) if column_step == size else (width, depth * size, column_step)
    return source, 0, length + 63, step, source + (count - 1) * step


@kernel(array(2, "C"), array(2, dtype="uint8"), types.boolean, types.int64, array(1, "C"), array(2, "C", written=True))
def multiply(team: int, x: Array, weight: Array, transposed: bool, kind: int, bias: Array, out: Array) -> None:
    """`out = x W + bias`, or `x W^T + bias` if `transposed`. `bias` may be empty. For the kind PAIRS, x holds pairs."""
    (rows, columns), size, pairs, threads = out.shape, size_of(kind), kind == PAIRS, thread_count(team)
    terms = weight.shape[1] if transposed else weight.shape[0]
    k_step, column_step = weight.strides[::-1] if transposed else weight.strides
    most_depth, most_width = _DEEP_BLOCK if k_step == size else _WIDE_BLOCK
    step, height = _even_step(terms, most_depth, 32), _even_step(rows, _MOST_ROWS, _ROWS)
    narrows = threads > 1 and (k_step == size or rows >= _MANY_ROWS)
    plan = (rows, columns, height, most_width // STRIP, narrows, threads)
    memory = np.empty((step + 1) * most_width + _ROWS * STRIP, np.float32)
    memory[:most_width] = 0
    zeros = address_of(memory)
    edge, packed = zeros + 4 * most_width, zeros + 4 * (most_width + _ROWS * STRIP)

    first_row, stop_row, left, right = _piece(draw(team), *plan)
    while left < right:
        coming, width = (0, 0, 0, 0), right - left
        for top in range(0, terms, step):
            depth, source = min(step, terms - top), address_of(weight) + top * k_step + left * column_step
            pack(source, k_step, column_step, kind, depth, width, packed)
            if top + step < terms:
                ahead = _lines(source + step * k_step, k_step, column_step, size, min(step, terms - top - step), width)
            else:
                coming = _piece(draw(team), *plan)
                source = address_of(weight) + coming[2] * column_step
                ahead = _lines(source, k_step, column_step, size, min(step, terms), coming[3] - coming[2])
                if coming[2] == coming[3]:
                    ahead = (zeros, 0, 0, 0, zeros)
            words, row = word_count(depth, kind), first_row
            while row < stop_row:
                count = 4 if stop_row - row == 8 else min(_ROWS, stop_row - row)
                a = (address_of(x) + row * x.strides[0] + 4 * word_count(top, kind), x.strides[0])
                for at in range(0, width, STRIP):
                    result = (address_of(out) + 4 * (row * columns + left + at), 4 * columns)
                    start = result if top else (address_of(bias) + 4 * (left + at) if len(bias) else zeros, 0)
                    whole, b = at + STRIP <= width, packed + 4 * at * words
                    given = (start, result) if whole else ((zeros, 0), (edge, 4 * STRIP))
                    ahead = _tile(pairs, a, count, b, words, given[0], given[1], ahead)
                    for i in range(0 if whole else count):
                        for j in range(width - at):
                            total = number(start[0] + i * start[1], j) + number(edge, i * STRIP + j)
                            put(result[0] + i * result[1] + 4 * j, total)
                row += count
        first_row, stop_row, left, right = coming
    memory[0] = 0  # Numba would free it after its last use, and its address is no use


@kernel(array(2, "C"), types.boolean, array(2, "C", written=True))
def round_rows(team: int, x: Array, paired: bool, out: Array) -> None:
    """Round x to bfloat16, as floats or as pairs."""
    step = (1 << 14) // x.shape[1] + 1
    for first in pieces(team, len(x), step):
        for row in range(first, min(first + step, len(x))):
            round_row(address_of(x[row]), x.shape[1], paired, address_of(out[row]))
