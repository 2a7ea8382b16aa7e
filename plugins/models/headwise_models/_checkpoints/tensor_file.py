"""One safetensors file of a checkpoint, mapped into memory a tensor at a time."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headwise.services import open_safetensors
from headwise_models._errors import CheckpointError

# NumPy has no bfloat16, and importing ml_dtypes takes longer than reading a small model. So it is read as its bits.
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Tensors(Protocol):
    def shape(self, name: str) -> tuple[int, ...]: ...

    def stored(self, name: str) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Alias:
    """A tensor under another name."""

    tensors: Tensors
    name: str

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.shape(self.name)

    def stored(self, name: str) -> NDArray[Any]:
        return self.tensors.stored(self.name)


class TensorFile:
    def __init__(self, path: Path) -> None:
        self._path, self._tensors, end = path, dict[str, tuple[str, tuple[int, ...], int]](), path.stat().st_size
        with open_safetensors(path) as file:  # it has checked that the tensors fill the file's end, with no gaps
            for name in reversed(file.offset_keys()):
                dtype, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
                end -= math.prod(shape) * int((re.findall(r"\d+", dtype) or [8])[0]) // 8
                self._tensors[name] = dtype, shape, end
        self.names = sorted(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        dtype, shape, _ = self._tensors[name]
        if dtype not in _FLOATS:
            raise CheckpointError(f"the tensor {name} has dtype {dtype}; quantised weights are not supported")
        return shape

    def stored(self, name: str) -> NDArray[Any]:
        """A read-only view, to be indexed and then given to `copy_floats`."""
        shape, (dtype, _, start) = self.shape(name), self._tensors[name]
        if 0 in shape:
            return np.empty(shape, _FLOATS[dtype])
        return np.asarray(np.memmap(self._path, _FLOATS[dtype], "r", start, shape))

    def lasting(self, name: str) -> NDArray[Any] | None:
        """A view that a model may keep. None unless the file is the hub's or read-only: another may be saved over."""
        if self._whole is None:
            return None
        shape, (dtype, _, start) = self.shape(name), self._tensors[name]
        return np.frombuffer(self._whole, _FLOATS[dtype], math.prod(shape), start).reshape(shape)

    @cached_property
    def _whole(self) -> NDArray[np.uint8] | None:
        """One mapping for all tensors, since each holds a file descriptor."""
        path = self._path.resolve()
        named_by_content = path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{40,}", path.name)
        return np.memmap(path, mode="r") if named_by_content or not path.stat().st_mode & 0o222 else None


def widened(stored: NDArray[Any]) -> NDArray[Any]:
    """A copy, in at least float32."""
    return copy_floats(stored, np.empty(stored.shape, np.float64 if stored.dtype == np.float64 else np.float32))


def copy_floats(stored: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    if stored.dtype.kind == "f":
        out[...] = stored
    elif out.dtype == np.float32:  # a bfloat16 is the upper half of a float32
        np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = copy_floats(stored, np.empty(stored.shape, np.float32))
    return out
