"""Keeps a recording's arrays in a temporary file once they are many, so that memory holds one stage at a time."""

import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise._errors import FileError

_MAX_BYTES_IN_MEMORY = 1 << 26


class _OnDisk(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Spill:
    """The file has no name, so it goes with this object or with the process."""

    def __init__(self) -> None:
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def keep(self, array: NDArray[Any]) -> NDArray[Any] | _OnDisk:
        self._bytes += array.nbytes
        if self._bytes <= _MAX_BYTES_IN_MEMORY:
            return np.array(array, order="C")
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this object)
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, 2)
            np.ascontiguousarray(array).tofile(self._file)
        except OSError as error:
            raise SpillError(
                f"cannot keep the diff's stages in {tempfile.gettempdir()} ({error}); set TMPDIR"
            ) from error
        return _OnDisk(offset, array.shape, array.dtype)

    def read(self, kept: NDArray[Any] | _OnDisk) -> NDArray[Any]:
        if not isinstance(kept, _OnDisk):
            return kept
        assert self._file is not None
        self._file.seek(kept.offset)
        return np.fromfile(self._file, kept.dtype, int(np.prod(kept.shape))).reshape(kept.shape)


class SpillError(FileError):
    """It is no fault of the side that was running."""


class SpilledParts(Mapping[str, NDArray[Any]]):
    """Copies of one stage's arrays, by name."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self._kept = spill, dict[str, NDArray[Any] | _OnDisk]()

    def add(self, parts: Mapping[str, NDArray[Any]]) -> None:
        self._kept.update({name: self._spill.keep(part) for name, part in parts.items()})

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._spill.read(self._kept[name])

    def __contains__(self, name: object) -> bool:
        return name in self._kept

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)
