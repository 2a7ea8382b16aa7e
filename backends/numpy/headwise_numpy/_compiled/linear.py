"""Many rows times a weight matrix, by threads that take the work as they come.

A thread widens a block of the matrix into its cache, and runs the rows past it. When no block is left to start, it
joins one that is under way. So a weight is seldom packed twice, and nobody waits for a core that is slow or late.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headwise.backend import Array
from headwise_numpy._compiled.atomics import COUNTERS, add, read, wait_for
from headwise_numpy._compiled.vectors import LANES, array, compiled, helper, intrinsic
from headwise_numpy._compiled.weights import (
    FLOAT32,
    fetch,
    fetch_one,
    hint,
    pointer,
    prefetch,
    put,
    size_of,
    widened,
)

# The sums of a tile take 24 of the 32 registers of AVX-512 and NEON, and 12 of the 16 of AVX2.
_ROWS, _STRIP, _SIDE = 6, 64 if LANES == 32 else 16, LANES // 2
WIDTH, DEPTH = 192, 768 if LANES == 32 else 576  # of a block, which is to stay in the second cache
SCRATCH = (DEPTH + _ROWS + 1) * WIDTH  # floats: a packed block, a tile at the edge, and a row of zeros
_TURN, _LEAST_JOINED = 2 * _ROWS, 48  # rows: those taken at once, and the fewest that repay packing a block again
_GATHERED = 16  # rows of a matrix that are read side by side, to keep many loads in flight
LINE = 8  # counters to a cache line. The whole product has a line, and so has each block
_STARTED, _TAKEN, _FINISHED = 0, 0, 1
_IN, _OUT, _FLOATS = array(2, "C"), array(2, "C", written=True), array(1, "C", written=True)
_BYTES, _WORDS = array(2, dtype="uint8"), [types.int64] * 9


@intrinsic
def _tile(
    _: Any, a: Any, a_step: Any, rows: Any, b: Any, depth: Any, start: Any, start_step: Any, out: Any, out_step: Any
) -> Any:
    """`out = start + a b`, for up to _ROWS rows and a packed strip. Matrices are addresses, with their rows' steps."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, a_step, rows, b, depth, start, start_step, out, out_step = values
        word, vector, lanes = a.type, ir.VectorType(ir.FloatType(), _STRIP), ir.VectorType(ir.IntType(32), _STRIP)
        kind = ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{_STRIP}f32")
        last = builder.sub(rows, word(1))  # past the end, the last row is worked out and stored again
        numbers = [builder.select(builder.icmp_signed("<", word(i), last), word(i), last) for i in range(_ROWS)]

        def each_row(first: Any, step: Any) -> list[Any]:
            return [builder.add(first, builder.mul(number, step)) for number in numbers]

        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in numbers]
        factors = [pointer(builder, row, ir.FloatType()) for row in each_row(a, a_step)]
        for row in each_row(out, out_step):
            for line in range(0, 4 * _STRIP, 64):
                hint(builder, builder.add(row, word(line)), 2)
        with cgutils.for_range(builder, depth) as loop:
            weights = builder.load(builder.gep(pointer(builder, b, vector), [loop.index]), align=4)
            for total, row in zip(sums, factors, strict=True):
                one = builder.insert_element(vector(None), builder.load(builder.gep(row, [loop.index])), word(0))
                spread = builder.shuffle_vector(one, one, lanes(None))
                builder.store(builder.call(multiply_add, [spread, weights, builder.load(total)]), total)
        before = [builder.load(pointer(builder, row, vector), align=4) for row in each_row(start, start_step)]
        results = [builder.fadd(first, builder.load(total)) for first, total in zip(before, sums, strict=True)]
        for result, row in zip(results, each_row(out, out_step), strict=True):
            builder.store(result, pointer(builder, row, vector), align=4)

    return types.void(*_WORDS), generate


@intrinsic
def _turn_square(_: Any, source: Any, step: Any, kind: Any, target: Any) -> Any:
    """Widen and transpose _SIDE x _SIDE weights into a packed strip."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, step, kind, target = values
        word, order = source.type, ir.VectorType(ir.IntType(32), _SIDE)
        rows = [widened(builder, builder.add(source, builder.mul(step, word(i))), kind, _SIDE) for i in range(_SIDE)]
        for size in (1 << bit for bit in range(_SIDE.bit_length() - 1)):  # swap the off-diagonal squares of this size
            low = order([_SIDE + j - size if j & size else j for j in range(_SIDE)])
            high = order([_SIDE + j if j & size else j + size for j in range(_SIDE)])
            rows = [
                builder.shuffle_vector(rows[i & ~size], rows[i | size], high if i & size else low) for i in range(_SIDE)
            ]
        for i, row in enumerate(rows):
            builder.store(row, pointer(builder, builder.add(target, word(4 * _STRIP * i)), row.type), align=4)

    return types.void(*_WORDS[:4]), generate


@helper
def _place(packed: int, depth: int, k: int, column: int) -> int:
    """A packed block is its strips of _STRIP columns, one after another."""
    return packed + 4 * (((column // _STRIP) * depth + k) * _STRIP + column % _STRIP)


@compiled(*_WORDS[:7])
def _pack(source: int, k_step: int, column_step: int, kind: int, depth: int, width: int, packed: int) -> None:
    size = size_of(kind)
    if column_step == size:
        whole_depth, whole_width = depth, width - width % LANES
        for first in range(0, depth, _GATHERED):
            for column in range(0, whole_width, LANES):
                for k in range(first, min(first + _GATHERED, depth)):
                    at = source + k * k_step + column * size
                    prefetch(at + _GATHERED * k_step)
                    put(_place(packed, depth, k, column), fetch(at, kind))
    else:
        whole_depth, whole_width = depth - depth % _SIDE, width - width % _SIDE
        for column in range(0, whole_width, _SIDE):
            for k in range(0, whole_depth, _SIDE):
                at = source + column * column_step + k * size
                if k * size % 64 == 0:
                    for ahead in range(_SIDE, 2 * _SIDE):
                        prefetch(at + ahead * column_step)
                _turn_square(at, column_step, kind, _place(packed, depth, k, column))
    for column in range(width + -width % _STRIP):
        for k in range(whole_depth if column < whole_width else 0, depth):
            weight = fetch_one(source + k * k_step + column * column_step, kind) if column < width else 0
            put(_place(packed, depth, k, column), weight)


@helper
def _count(size: int, most: int) -> int:
    return (size + most - 1) // most


@compiled(_IN, _BYTES, types.int64, types.boolean, _IN, _OUT, COUNTERS, _FLOATS, types.int64)
def _work_on(
    x: Array, weight: Array, kind: int, turned: bool, bias: Array, out: Array, counters: Array, own: Array, block: int
) -> None:
    """Blocks are numbered across the columns first. Each adds to the one above it, which must be finished."""
    (rows, columns), terms, across = out.shape, x.shape[1], _count(out.shape[1], WIDTH)
    step = _count(_count(terms, _count(terms, DEPTH)), _SIDE) * _SIDE
    top, left = block // across * step, block % across * WIDTH
    depth, width = min(step, terms - top), min(WIDTH, columns - left)
    k_step, column_step = (size_of(kind), weight.strides[0]) if turned else (weight.strides[0], size_of(kind))
    packed, result = types.int64(own.ctypes.data), types.int64(out.ctypes.data) + 4 * left
    edge, zeros = packed + 4 * DEPTH * WIDTH, packed + 4 * (DEPTH + _ROWS) * WIDTH
    source = types.int64(weight.ctypes.data) + top * k_step + left * column_step
    _pack(source, k_step, column_step, kind, depth, width, packed)
    start, start_step = types.int64(bias.ctypes.data) + 4 * left if len(bias) else zeros, 0
    if top:
        start, start_step = result, 4 * columns
        wait_for(counters, LINE * (1 + block - across) + _FINISHED, rows)
    while True:
        first = add(counters, LINE * (1 + block) + _TAKEN, _TURN)
        if first >= rows:
            return
        end = min(first + _TURN, rows)
        for row in range(first, end, _ROWS):
            a, count = types.int64(x.ctypes.data) + 4 * (row * terms + top), min(_ROWS, end - row)
            for at in range(0, width, _STRIP):
                before, after = start + row * start_step + 4 * at, result + 4 * (row * columns + at)
                whole, b = at + _STRIP <= width, packed + 4 * at * depth
                given = (before, start_step, after, 4 * columns) if whole else (zeros, 0, edge, 4 * _STRIP)
                _tile(a, 4 * terms, count, b, depth, given[0], given[1], given[2], given[3])
                for i in range(0 if whole else count):
                    for j in range(width - at):
                        total = fetch_one(edge + 4 * (i * _STRIP + j), FLOAT32)
                        put(after + 4 * (i * columns + j), fetch_one(before + i * start_step + 4 * j, FLOAT32) + total)
        add(counters, LINE * (1 + block) + _FINISHED, end - first)


@compiled(_IN, _BYTES, types.int64, types.boolean, _IN, _OUT, COUNTERS, _FLOATS, types.boolean)
def take_part(
    x: Array, weight: Array, kind: int, turned: bool, bias: Array, out: Array, counters: Array, own: Array, wait: bool
) -> None:
    """Work on `out = x W + bias`, or on `x W^T + bias` if `turned`, until nothing is left to take.

    `weight` is W's bytes, and `bias` has one row or none. `counters` are zeros, and `own` is this thread's SCRATCH,
    which starts as zeros. With `wait`, it returns only when all of `out` is set.
    """
    blocks = len(counters) // LINE - 1
    joined = blocks
    while joined:
        block = add(counters, _STARTED, 1)
        if block >= blocks:
            block = joined = joined - 1
            if len(x) - read(counters, LINE * (1 + block) + _TAKEN) < _LEAST_JOINED:
                continue
        _work_on(x, weight, kind, turned, bias, out, counters, own, block)
    for block in range(blocks if wait else 0):
        wait_for(counters, LINE * (1 + block) + _FINISHED, len(x))
