"""The innermost loop of a matmul: a few rows times a strip of weights, with the sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headwise_numpy._compiled import bfloat16
from headwise_numpy._compiled.bfloat16 import HAS_DOT_PRODUCTS
from headwise_numpy._compiled.memory import BFLOAT16, FLOAT32, hint, pointer, widened
from headwise_numpy._compiled.packing import PAIRS, STRIP, joined
from headwise_numpy._compiled.vectors import helper, intrinsic

ROWS = 6  # whose sums take 24 of the 32 registers of AVX-512, or 12 of the 16 of AVX2
_UNROLLED = 64 // STRIP  # terms between two prefetches
_VECTOR, _WORD = ir.VectorType(ir.FloatType(), STRIP), ir.IntType(64)
_PLACE, _AHEAD = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 5)


def _multiply_add(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{STRIP}f32"), [a, b, sums])


def _add_pairs(builder: Any, *vectors: Any) -> Any:
    orders = [ir.VectorType(ir.IntType(32), 16)([*range(at, at + 16)]) for at in range(0, STRIP, 16)]
    registers = ([builder.shuffle_vector(x, x, order) for x in vectors] for order in orders)
    return joined(builder, [bfloat16.dot_product(builder, *operands) for operands in registers])


def _tiler(height: int, accumulate: Any = _multiply_add, packs: int | None = None) -> Any:
    @intrinsic
    def tile(_: Any, a: Any, rows: Any, b: Any, source: Any, depth: Any, start: Any, out: Any, ahead: Any) -> Any:
        """`out = start + a b`, for up to `height` rows and a packed strip. A matrix is an address and its rows' step.

        One that `packs` a kind of weight fills the strip from `source` as it goes, which hides the time of that.
        `ahead` is what is left to prefetch: a row, an offset in it, the rows' length and step, and the last row. The
        tile returns what it has left of that.
        """

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            a, rows, b, source, depth, start, out, ahead = values
            last = builder.sub(rows, _WORD(1))  # past the end, the last row is worked out and stored again
            numbers = [builder.select(builder.icmp_signed("<", _WORD(i), last), _WORD(i), last) for i in range(height)]

            def each_row(matrix: Any) -> list[Any]:
                first, step = cgutils.unpack_tuple(builder, matrix)
                return [builder.add(first, builder.mul(number, step)) for number in numbers]

            def add_term(k: Any) -> None:
                place, (first, step) = (
                    builder.gep(pointer(builder, b, _VECTOR), [k]),
                    cgutils.unpack_tuple(builder, source),
                )
                if packs is None:
                    weights = builder.load(place, align=4)
                else:
                    weights = widened(builder, builder.add(first, builder.mul(k, step)), _WORD(packs), STRIP)
                    builder.store(weights, place, align=4)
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

        return _AHEAD(_PLACE, types.int64, types.int64, _PLACE, types.int64, _PLACE, _PLACE, _AHEAD), generate

    return tile


def _prefetch_line(builder: Any, ahead: Any) -> Any:
    row, offset, length, step, last = cgutils.unpack_tuple(builder, ahead)
    hint(builder, builder.add(row, offset), 2)
    offset = builder.add(offset, _WORD(64))
    goes_on, below = builder.icmp_signed("<", offset, length), builder.add(row, step)
    row = builder.select(goes_on, row, builder.select(builder.icmp_signed("<", below, last), below, last))
    return builder.insert_value(builder.insert_value(ahead, row, 0), builder.select(goes_on, offset, _WORD(0)), 1)


_six_rows, _four_rows = _tiler(ROWS), _tiler(4)
_packing_float32, _packing_bfloat16 = _tiler(ROWS, packs=FLOAT32), _tiler(ROWS, packs=BFLOAT16)
_six_rows_of_pairs, _four_rows_of_pairs = (
    _tiler(height, _add_pairs if HAS_DOT_PRODUCTS else _multiply_add) for height in (ROWS, 4)
)


@helper
def multiply_tile(
    kind: int, a: Any, rows: int, b: int, source: Any, depth: int, start: Any, out: Any, ahead: Any
) -> Any:
    """The tile that fits. If `source` has an address, the strip is still to be packed."""
    operands = (a, rows, b, source, depth, start, out, ahead)
    if source[0]:
        return _packing_float32(*operands) if kind == FLOAT32 else _packing_bfloat16(*operands)
    if HAS_DOT_PRODUCTS and kind == PAIRS:
        return _six_rows_of_pairs(*operands) if rows > 4 else _four_rows_of_pairs(*operands)
    return _six_rows(*operands) if rows > 4 else _four_rows(*operands)
