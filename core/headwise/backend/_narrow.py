"""A weight that stays in the 16 bits in which its checkpoint holds it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray


class NarrowWeight(NDArrayOperatorsMixin):
    """Stands for a float32 matrix on the host. Only a backend that names `stored_dtype` in `narrow_dtypes` gets one.

    To anything but that backend's matmuls it behaves as a read-only NumPy array, and is widened for each use.

    Attributes:
        bits: C-contiguous uint16, which may be a mapped file.
        stored_dtype: "bfloat16" or "float16".
    """

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, bits: NDArray[np.uint16], stored_dtype: str) -> None:
        self.bits, self.stored_dtype, self.shape, self.size = bits, stored_dtype, bits.shape, bits.size

    def widened(self, index: Any = ...) -> NDArray[np.float32]:
        """A new array with exactly these values."""
        bits = np.asarray(self.bits[index])
        if self.stored_dtype == "float16":
            return bits.view(np.float16).astype(np.float32)
        wide: NDArray[Any] = np.left_shift(bits, 16, dtype=np.uint32)  # a bfloat16 is the upper half of a float32
        return wide.view(np.float32)

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        part = self.widened(index)
        if part.ndim:
            part.flags.writeable = False  # a write would be lost
        return part

    def __len__(self) -> int:
        return len(self.bits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.widened() if copy else self[...]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(x[...] if isinstance(x, NarrowWeight) else x for x in arrays)

        return getattr(ufunc, method)(
            *plain(inputs), **options | ({"out": plain(options["out"])} if "out" in options else {})
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a NarrowWeight has no attribute {name!r}")
        return getattr(self[...], name)
