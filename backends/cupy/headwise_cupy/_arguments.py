"""The bytes of a kernel's arguments.

Every field has 8 bytes, so no compiler pads a struct. An int or a bool is an `Index`, a float is a `double`, an array
or None is a `Tensor`, and a tuple is a struct of these.
"""

import struct

from headwise.backend import Array

_TENSOR = struct.Struct("=Q4q4qqq")
_ABSENT = bytes(_TENSOR.size)
_TYPES = {"e": 1, "E": 2}  # `Type` in tensor.cuh, by the dtype's character: float16, bfloat16


def pack(argument: object) -> bytes:
    if argument is None:
        return _ABSENT
    if isinstance(argument, int):
        return struct.pack("=q", argument)
    if isinstance(argument, float):
        return struct.pack("=d", argument)
    if isinstance(argument, tuple):
        return b"".join(map(pack, argument))
    return pack_tensor(argument)


def pack_tensor(array: Array) -> bytes:
    """An array of up to four axes, as one of four with leading ones."""
    missing, size = 4 - array.ndim, array.itemsize
    strides = [0] * missing + [step // size for step in _steps(array)]
    kind = _TYPES.get(array.dtype.char, 0)
    return _TENSOR.pack(array.data.ptr, *[1] * missing, *array.shape, *strides, kind, is_packed(array))


def is_packed(array: Array) -> bool:
    """Whether every row can be read 16 bytes, or four elements, at a time."""
    *outer, inner = _steps(array) or [0]
    if inner != array.itemsize or array.shape[-1] % 4:
        return False
    return not any(size % 16 for size in (array.data.ptr, array.shape[-1] * inner, *outer))


def _steps(array: Array) -> list[int]:
    return [0 if size == 1 else step for size, step in zip(array.shape, array.strides, strict=True)]
