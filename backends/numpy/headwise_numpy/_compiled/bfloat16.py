"""Rounding to bfloat16, and the processor's dot products of bfloat16 pairs.

A pair is a 32-bit word with two consecutive terms of a sum. The instruction adds the product of the upper halves
first, so the earlier term goes there. The sums are then those of float32 multiply-adds in order, to the bit, except
that the instruction takes subnormal numbers for zero.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from headwise_numpy._compiled.memory import pointer, read_vector
from headwise_numpy._compiled.vectors import LANES, compiled, intrinsic

HAS_DOT_PRODUCTS = bool(binding.get_host_cpu_features().get("avx512bf16"))
_WORD, _FLOATS = ir.IntType(32), ir.VectorType(ir.FloatType(), 16)


class _BfloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BfloatType)

    def __hash__(self) -> int:
        return hash(_BfloatType)


def dot_product(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """For intrinsics: AVX-512's `vdpbf16ps`, on 16 lanes. The pairs are held in vectors of floats."""
    pairs = ir.VectorType(_BfloatType(), 32)
    kind = ir.FunctionType(_FLOATS, [_FLOATS, pairs, pairs])
    instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(instruction, [sums, builder.bitcast(a, pairs), builder.bitcast(b, pairs)])


def _rounded(builder: Any, address: Any, count: int) -> Any:
    """Words whose upper halves are `count` floats, each rounded to the nearest bfloat16, with ties to even."""
    floats, words = read_vector(builder, address, ir.FloatType(), count), ir.VectorType(_WORD, count)
    bits = builder.bitcast(floats, words)
    is_odd = builder.and_(builder.lshr(bits, words([16] * count)), words([1] * count))
    nearest = builder.add(builder.add(bits, words([0x7FFF] * count)), is_odd)
    chosen = builder.select(builder.fcmp_unordered("uno", floats, floats), words([0x7FC00000] * count), nearest)
    return builder.and_(chosen, words([-0x10000] * count))


def _rounder(count: int, paired: bool) -> Any:
    @intrinsic
    def convert(_: Any, source: Any, target: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            result = _rounded(builder, values[0], count)
            if paired and count > 1:
                halves = builder.bitcast(result, ir.VectorType(ir.IntType(16), 2 * count))
                order = ir.VectorType(_WORD, count)([2 * (i ^ 1) + 1 for i in range(count)])
                result = builder.shuffle_vector(halves, halves, order)
            builder.store(result, pointer(builder, values[1], result.type), align=4)

        return types.void(types.int64, types.int64), generate

    return convert


_round_lanes, _round_one, _pair_lanes, _pair_two = (
    _rounder(count, paired) for count, paired in ((LANES, False), (1, False), (LANES, True), (2, True))
)


@compiled(types.int64, types.int64, types.boolean, types.int64)
def round_row(source: int, count: int, paired: bool, target: int) -> None:
    """Round `count` floats to bfloat16, and store them as floats or as pairs. A zero completes an odd pair."""
    whole = count - count % LANES
    if HAS_DOT_PRODUCTS and paired:
        for j in range(0, whole, LANES):
            _pair_lanes(source + 4 * j, target + 2 * j)
        for j in range(whole, count - 1, 2):
            _pair_two(source + 4 * j, target + 2 * j)
        if count % 2:
            _round_one(source + 4 * (count - 1), target + 2 * (count - 1))
        return
    for j in range(0, whole, LANES):
        _round_lanes(source + 4 * j, target + 4 * j)
    for j in range(whole, count):
        _round_one(source + 4 * j, target + 4 * j)
