"""Shares another library's array with torch, where that is safe."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.dlpack import from_dlpack

_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def shared(array: Any) -> Tensor | None:
    """None if `array` must be copied: given a negative stride, torch aborts the interpreter."""
    try:
        strides = getattr(array, "strides", None) or _exported_strides(array)
        return None if any(stride < 0 for stride in strides) else from_dlpack(array)
    except BufferError:  # it cannot be exported as it is, being read-only, say
        return None


def _exported_strides(array: Any) -> Sequence[int]:
    capsule = array.__dlpack__()  # it owns the header
    header = _Header.from_address(_contents(capsule, b"dltensor"))
    return list(header.strides[: header.ndim]) if header.strides else ()
