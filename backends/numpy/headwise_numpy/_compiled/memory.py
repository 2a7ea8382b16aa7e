"""Reads and writes by address. Weights are read where they lie, in 32 or 16 bits, and widened in registers."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from headwise_numpy._compiled.vectors import LANES, VECTOR, helper, intrinsic

FLOAT32, BFLOAT16, FLOAT16 = range(3)  # as `headwise_numpy._linear` numbers them
_WORD, _FLOAT = ir.IntType(32), ir.FloatType()
_HAS_HALVES = not binding.get_process_triple().startswith("x86") or binding.get_host_cpu_features().get("f16c")


@helper
def size_of(kind: int) -> int:
    return 4 if kind == FLOAT32 else 2


def pointer(builder: Any, address: Any, target: Any) -> Any:
    return builder.inttoptr(address, target.as_pointer())


def read_vector(builder: Any, address: Any, element: Any, count: int) -> Any:
    return builder.load(pointer(builder, address, ir.VectorType(element, count)), align=1)


def from_float16(builder: Any, halves: Any) -> Any:
    """From a vector of 16-bit integers that hold their bits."""
    count = halves.type.count
    words, floats = ir.VectorType(_WORD, count), ir.VectorType(_FLOAT, count)
    if _HAS_HALVES:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), count)), floats)
    bits = builder.zext(halves, words)
    size = builder.and_(bits, words([0x7FFF] * count))
    moved = builder.shl(size, words([13] * count))
    finite = builder.bitcast(builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * count)), words)
    special = builder.icmp_unsigned(">=", size, words([0x7C00] * count))
    wide = builder.select(special, builder.or_(moved, words([0x7F800000] * count)), finite)
    return builder.bitcast(builder.or_(wide, builder.shl(builder.xor(bits, size), words([16] * count))), floats)


def widened(builder: Any, address: Any, kind: Any, count: int) -> Any:
    """For intrinsics: a vector of the `count` weights from `address` on."""
    words, floats = ir.VectorType(_WORD, count), ir.VectorType(_FLOAT, count)
    result = cgutils.alloca_once(builder, floats)
    with builder.if_else(builder.icmp_signed("==", kind, kind.type(BFLOAT16))) as (upper_half, other):
        with upper_half:
            bits = builder.zext(read_vector(builder, address, ir.IntType(16), count), words)
            builder.store(builder.bitcast(builder.shl(bits, words([16] * count)), floats), result)
        with other, builder.if_else(builder.icmp_signed("==", kind, kind.type(FLOAT32))) as (whole, half):
            with whole:
                builder.store(read_vector(builder, address, _FLOAT, count), result)
            with half:
                builder.store(from_float16(builder, read_vector(builder, address, ir.IntType(16), count)), result)
    return builder.load(result)


@intrinsic
def fetch(_: Any, address: Any, kind: Any) -> Any:
    """LANES weights."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return widened(builder, values[0], values[1], LANES)

    return VECTOR(types.int64, types.int64), generate


@intrinsic
def fetch_one(_: Any, address: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(widened(builder, values[0], values[1], 1), _WORD(0))

    return types.float32(types.int64, types.int64), generate


@helper
def number(address: int, index: int) -> float:
    """An element of a float32 vector."""
    return fetch_one(address + 4 * index, FLOAT32)  # type: ignore[no-any-return]


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    """Where an array starts, or 0 if it is empty."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields, zero = context.make_array(array)(context, builder, values[0]), ir.IntType(64)(0)
        return builder.select(
            builder.icmp_signed(">", fields.nitems, zero), builder.ptrtoint(fields.data, zero.type), zero
        )

    return types.int64(array), generate


@intrinsic
def put(_: Any, address: Any, value: Any) -> Any:
    """Store a vector, or one float."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], pointer(builder, values[0], values[1].type), align=4)

    return types.void(types.int64, VECTOR if value == VECTOR else types.float32), generate


def hint(builder: Any, address: Any, level: int) -> None:
    """For intrinsics: ask for a line in the first or second cache. Any address will do."""
    place = pointer(builder, address, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [place.type, _WORD, _WORD, _WORD])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [place, _WORD(0), _WORD(4 - level), _WORD(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda context, builder, _, values: hint(builder, values[0], 2)
