"""One safetensors file of a checkpoint, which is opened once and read a tensor at a time."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from weakref import finalize

import numpy as np
from numpy.typing import NDArray

from headwise_models._checkpoints.source import Source, stamp_of
from headwise_models._errors import CheckpointError, UnsupportedModelError

# NumPy has no bfloat16, and importing ml_dtypes takes longer than reading a small model. So it is read as its bits.
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER = 100_000_000  # bytes, as the format has it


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
    """Only a file of the hub's cache is mapped into memory, since any other may be saved over."""

    def __init__(self, source: Source, name: str, path: Path) -> None:
        self.path, self._source, self._name = path, source, name
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        finalize(self, self._file.close)
        self.stamp = source.check_unchanged(name, stamp_of(self._file.fileno()))
        try:
            self._tensors = self._read_header(self.stamp[1] if self.stamp else 0)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{path} is truncated or is not a safetensors file ({error})") from error
        self.names, target = sorted(self._tensors), path.resolve()
        self._is_immutable = target.parent.name == "blobs" and bool(re.fullmatch("[0-9a-f]{40,}", target.name))

    def _read_header(self, size: int) -> dict[str, tuple[str, tuple[int, ...], int]]:
        """The dtype, shape and first byte of each tensor. The tensors must fill the rest of the file."""
        length = int.from_bytes(self._file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER):
            raise ValueError("its header is cut off")
        header, tensors, end = json.loads(self._file.read(length)), {}, 0
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
            if start != end or not all(type(number) is int and number >= 0 for number in (*shape, start, stop - start)):
                raise ValueError(f"the place of {name} is not valid")
            if dtype in _FLOATS and stop - start != math.prod(shape) * np.dtype(_FLOATS[dtype]).itemsize:
                raise ValueError(f"the shape of {name} does not fit its bytes")
            tensors[name], end = (dtype, shape, 8 + length + start), stop
        if 8 + length + end != size:
            raise ValueError(f"it has {size:,} bytes, and its header says {8 + length + end:,}")
        return tensors

    def shape(self, name: str) -> tuple[int, ...]:
        dtype, shape, _ = self._tensors[name]
        if dtype not in _FLOATS:
            raise UnsupportedModelError(f"the tensor {name} has dtype {dtype}; quantised weights are not implemented")
        return shape

    def stored(self, name: str) -> NDArray[Any]:
        """In the file's dtype, to be indexed and then given to `copy_floats`. It is writable if it is not mapped."""
        shape, (dtype, _, start) = self.shape(name), self._tensors[name]
        if self._is_immutable and 0 not in shape:
            return np.asarray(np.memmap(self._file, _FLOATS[dtype], "r", start, shape))
        tensor = np.empty(shape, _FLOATS[dtype])
        self._file.seek(start)
        self._file.readinto(tensor.reshape(-1).view(np.uint8).data)
        self._source.check_unchanged(self._name, stamp_of(self._file.fileno()))
        return tensor

    def mapped(self, name: str) -> NDArray[Any] | None:
        """A view that a model may keep, if the file is the hub's."""
        if not self._is_immutable:
            return None
        shape, (dtype, _, start) = self.shape(name), self._tensors[name]
        return np.frombuffer(self._whole, _FLOATS[dtype], math.prod(shape), start).reshape(shape)

    @cached_property
    def _whole(self) -> NDArray[np.uint8]:
        """One mapping for all tensors, since each holds a file descriptor."""
        return np.memmap(self._file, mode="r")


def open_tensors(source: Source, name: str) -> TensorFile:
    """A file of weights that `source` must have."""
    if (path := source.file(name)) is None:
        raise CheckpointError(
            f"it has no {name}{source.cache_note}. Weights that are only in a pickle, such as a .bin file, can run "
            "code and are never opened; convert them to safetensors"
        )
    return TensorFile(source, name, path)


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
