"""Copies between matrices of any strides, which are quick where the rows of both are contiguous."""

from typing import Any

from llvmlite import ir
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import LANES, address, array, compiled, full, intrinsic, load, store

_SIDE = 4
_ROW, _ORDER = ir.VectorType(ir.FloatType(), _SIDE), ir.VectorType(ir.IntType(32), _SIDE)


@compiled(array(2), types.float32, array(2, written=True))
def scale(source: Array, factor: float, target: Array) -> None:
    """Set the top left of `target` to `source * factor`."""
    width = source.shape[1]
    whole = width - width % LANES if source.strides[1] == target.strides[1] == 4 else 0
    for i in range(len(source)):
        for at in range(0, whole, LANES):
            store(target, i, at, load(source, i, at) * factor)
        for j in range(whole, width):
            target[i, j] = source[i, j] * factor


@compiled(array(2, "C", written=True))
def clear(rows: Array) -> None:
    """Zero a scratch array."""
    for i in range(len(rows)):
        for at in range(0, rows.shape[1], LANES):
            store(rows, i, at, full(0))


@compiled(array(2, "C", written=True), array(2, written=True), types.boolean)
def move(source: Array, target: Array, add: bool) -> None:
    """Set `target` to the top left of a scratch array, or add that to it; and then zero the scratch array."""
    width = target.shape[1]
    whole = width - width % LANES if target.strides[1] == 4 else 0
    for i in range(len(target)):
        for at in range(0, whole, LANES):
            store(target, i, at, load(source, i, at) + load(target, i, at) if add else load(source, i, at))
        for j in range(whole, width):
            target[i, j] = source[i, j] + target[i, j] if add else source[i, j]
    clear(source)


@intrinsic
def _transpose_square(_: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def rows(which: int, first: Any, at: Any) -> list[Any]:
            places = ([builder.add(first, first.type(i)), at] for i in range(_SIDE))
            return [address(context, builder, signature.args[which], values[which], p, _ROW) for p in places]

        square = [builder.load(place, typ=_ROW, align=4) for place in rows(0, values[2], values[3])]
        halves = _ORDER([0, 4, 1, 5]), _ORDER([2, 6, 3, 7])
        for _ in range(2):  # zipping rows i and i + 2, twice over, transposes
            square = [builder.shuffle_vector(square[i], square[i + 2], half) for i in range(2) for half in halves]
        for vector, place in zip(square, rows(1, values[3], values[2]), strict=True):
            builder.store(vector, place, align=4)

    return types.void(source, target, types.intp, types.intp), generate


@compiled(array(2), array(2, written=True))
def transpose(source: Array, target: Array) -> None:
    """Set the top left of `target` to `source.T`."""
    height, width = source.shape
    rows = height - height % _SIDE if source.strides[1] == target.strides[1] == 4 else 0
    columns = width - width % _SIDE
    for j in range(0, columns, _SIDE):
        for i in range(0, rows, _SIDE):
            _transpose_square(source, target, i, j)
    for i in range(height):
        for j in range(columns if i < rows else 0, width):
            target[j, i] = source[i, j]
