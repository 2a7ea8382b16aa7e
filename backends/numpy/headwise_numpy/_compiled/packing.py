"""Copies a block of a weight matrix into the order in which `matmul` reads it.

A packed block is strips of STRIP columns, one after another. A strip has a row of 32-bit words for each term of the
sum: floats, or for the kind PAIRS a row for each two terms, as `bfloat16` describes them.
"""

from typing import Any

from llvmlite import ir
from numba import types

from headwise_numpy._compiled.bfloat16 import HAS_DOT_PRODUCTS
from headwise_numpy._compiled.memory import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    fetch,
    fetch_one,
    from_float16,
    pointer,
    put,
    read_vector,
    size_of,
)
from headwise_numpy._compiled.vectors import LANES, VECTOR, compiled, helper, intrinsic

PAIRS = 3  # bfloat16 weights that are not widened
STRIP = 64 if LANES == 32 else 16
_SIDE = LANES // 2  # the floats in one register
_WORD = ir.IntType(32)


def _shuffled(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_WORD, len(order))(order))


def joined(builder: Any, parts: list[Any]) -> Any:
    """For intrinsics: 2^n vectors end to end."""
    while len(parts) > 1:
        order = [*range(2 * parts[0].type.count)]
        parts = [_shuffled(builder, a, b, order) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _four_words(builder: Any, source: Any, step: Any) -> list[Any]:
    """The first four words of _SIDE rows, transposed. No shuffle leaves its 128 bits, which makes it a cheap one."""
    rows = [read_vector(builder, builder.add(source, builder.mul(step, step.type(i))), _WORD, 4) for i in range(_SIDE)]
    square = [joined(builder, rows[i::4]) for i in range(4)]
    zips = [[at + half + j // 2 + _SIDE * (j % 2) for at in range(0, _SIDE, 4) for j in range(4)] for half in (0, 2)]
    for _ in range(2):  # zipping rows i and i + 2, twice over, transposes
        square = [_shuffled(builder, square[i], square[i + 2], order) for i in range(2) for order in zips]
    return square


def _packed_rows(builder: Any, words: Any, kind: int) -> list[Any]:
    """From a word of each column, which is one weight or two."""
    if kind == FLOAT32:
        return [words]
    sixteen = words.type([16] * _SIDE)
    first, second = builder.shl(words, sixteen), builder.lshr(words, sixteen)
    if kind == FLOAT16:
        return [from_float16(builder, builder.trunc(x, ir.VectorType(ir.IntType(16), _SIDE))) for x in (words, second)]
    return [builder.or_(first, second)] if kind == PAIRS else [first, builder.shl(second, sixteen)]


def _transposer(kind: int) -> Any:
    @intrinsic
    def transpose(_: Any, source: Any, step: Any, target: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            source, step, target = values
            rows = [row for words in _four_words(builder, source, step) for row in _packed_rows(builder, words, kind)]
            for i, row in enumerate(rows):
                builder.store(row, pointer(builder, builder.add(target, step.type(4 * STRIP * i)), row.type), align=4)

        return types.void(*[types.int64] * 3), generate

    return transpose


_transpose_float32, _transpose_bfloat16, _transpose_float16, _transpose_pairs = map(_transposer, range(4))


@intrinsic
def _paired(_: Any, first: Any, second: Any) -> Any:
    """The pairs of two floats, or two vectors of them, that bfloat16 holds exactly."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sixteen = ir.VectorType(_WORD, LANES)([16] * LANES) if first == VECTOR else _WORD(16)
        upper, lower = (builder.bitcast(value, sixteen.type) for value in values)
        return builder.bitcast(builder.or_(upper, builder.lshr(lower, sixteen)), values[0].type)

    return first(first, first), generate


@helper
def word_count(terms: int, kind: int) -> int:
    return (terms + 1) // 2 if HAS_DOT_PRODUCTS and kind == PAIRS else terms


@helper
def _place(packed: int, words: int, row: int, column: int) -> int:
    return packed + 4 * (((column // STRIP) * words + row) * STRIP + column % STRIP)


@compiled(*[types.int64] * 7)
def pack(source: int, k_step: int, column_step: int, kind: int, depth: int, width: int, packed: int) -> None:
    """`depth` terms of `width` columns, with steps in bytes. Zeros fill the last strip."""
    size, words, pairs = size_of(kind), word_count(depth, kind), HAS_DOT_PRODUCTS and kind == PAIRS
    whole_depth = whole_width = 0  # what the vector loops cover
    if column_step == size:
        whole_depth, whole_width = depth - depth % 2 if pairs else depth, width - width % LANES
        for row in range(word_count(whole_depth, kind)):
            for column in range(0, whole_width, LANES):
                at = source + column * size + row * k_step * (2 if pairs else 1)
                weights = _paired(fetch(at, BFLOAT16), fetch(at + k_step, BFLOAT16)) if pairs else fetch(at, kind)
                put(_place(packed, words, row, column), weights)
    elif k_step == size:
        whole_depth, whole_width = depth - depth % (16 // size), width - width % _SIDE
        for column in range(0, whole_width, _SIDE):
            first, target = source + column * column_step, _place(packed, words, 0, column)
            for at in range(first, first + whole_depth * size, 16):
                if kind == BFLOAT16:
                    _transpose_bfloat16(at, column_step, target)
                elif kind == FLOAT32:
                    _transpose_float32(at, column_step, target)
                elif pairs:
                    _transpose_pairs(at, column_step, target)
                else:
                    _transpose_float16(at, column_step, target)
                target += 4 * STRIP * (8 if kind in (BFLOAT16, FLOAT16) else 4)
    for column in range(whole_width if whole_depth == depth else 0, width + -width % STRIP):
        for row in range(word_count(whole_depth, kind) if column < whole_width else 0, words):
            k, weight = 2 * row if pairs else row, types.float32(0)
            if column < width:
                at = source + k * k_step + column * column_step
                weight = fetch_one(at, BFLOAT16 if pairs else kind)
                if pairs and k + 1 < depth:
                    weight = _paired(weight, fetch_one(at + k_step, BFLOAT16))
            put(_place(packed, words, row, column), weight)
