"""One safetensors file of a checkpoint, mapped into memory a tensor at a time."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._files import open_safetensors
from headwise_models._errors import CheckpointError

# NumPy has no bfloat16, and importing ml_dtypes takes longer than reading a small model. So it is read as its bits.
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class TensorFile:
    def __init__(self, path: Path) -> None:
        with open_safetensors(path), path.open("rb") as file:  # the library checks the header against the file
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._path, self._start = path, file.tell()
        self.names = sorted(self._header.keys() - {"__metadata__"})

    def shape(self, name: str) -> tuple[int, ...]:
        if (dtype := self._header[name]["dtype"]) not in _FLOATS:
            raise CheckpointError(f"the tensor {name} has dtype {dtype}; quantised weights are not supported")
        return tuple(self._header[name]["shape"])

    def stored(self, name: str) -> NDArray[Any]:
        """A read-only view, to be indexed and then given to `copy_floats`."""
        shape, entry = self.shape(name), self._header[name]
        if 0 in shape:
            return np.empty(shape, _FLOATS[entry["dtype"]])
        return np.asarray(
            np.memmap(self._path, _FLOATS[entry["dtype"]], "r", self._start + entry["data_offsets"][0], shape)
        )


def copy_floats(stored: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    if stored.dtype.kind == "f":
        out[...] = stored
    elif out.dtype == np.float32:  # a bfloat16 is the upper half of a float32
        np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = copy_floats(stored, np.empty(stored.shape, np.float32))
    return out
