"""The half of a backend that deals with arrays: their namespace, dtypes, device and transfers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headwise.backend._memory import free_host_memory
from headwise.backend._types import Array

# The least stabiliser in use: a smaller one would round to zero, or overflow its quotient, in float32.
LEAST_EPSILON = 1e-30


class ArrayLibrary(ABC):
    """Attributes:
    name: what `device=` calls this backend, such as "torch:cuda:1".
    xp: an array API namespace (2024.12 or later).
    device: what `xp`'s creation functions take as `device=`.
    dtypes: the float dtypes that modules may use.
    mixed_precision: whether a 16-bit model has only its weights in 16 bits. Its activations are then float32, so a
        forward kernel may get a float32 input with 16-bit weights.
    mutable: whether arrays can be assigned to.
    expected_failures: conformance cases that are known to fail, as `{pattern: reason}`. A pattern is read as
        `headwise conformance -k` reads it, and every case that it matches must fail.
    """

    name: str
    xp: Any
    device: Any = None
    dtypes: tuple[str, ...] = ("float32", "float64")
    mixed_precision: bool = False
    mutable: bool = True
    expected_failures: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether `array` is this library's, and on this device."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Bring an array to the host; bfloat16 widens to float32. The result may share memory."""

    def from_numpy(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        """Bring a host array here, with any strides, perhaps read-only. The result may share memory."""
        return self.xp.asarray(array, dtype=self.dtype(dtype or array.dtype.name), device=self.device)

    def detach(self, array: Array) -> Array:
        """The same data, free of any autograd of the library's own."""
        return array

    def hand_back(self, output: Array, inputs: Sequence[object], trainable: bool) -> Array:
        """What a caller gets for `output`: the place to note that the library's autograd was cut off from `inputs`.

        `inputs` are the call's arrays before `detach`, weights included. `trainable` says that a weight is not frozen.
        """
        return output

    def draw_seed(self) -> int | None:
        """The seed of a module that was given none, from the library's own generator. None means a fresh one."""
        return None

    def synchronize(self) -> None:  # noqa: B027 (most devices have nothing to wait for)
        """Wait for the work that is queued on the device."""

    def free_memory(self) -> int:
        """How many bytes of arrays can still be made. A backend whose arrays are not on the host overrides it."""
        return free_host_memory()

    def dtype(self, name: str) -> Any:
        """The library's dtype of this name."""
        return getattr(self.xp, name)

    def dtype_name(self, array: Array) -> str:
        dtype, names = array.dtype, self._dtype_names
        if dtype not in names:  # NumPy's dtypes equal its scalar types, but hash differently
            names[dtype] = str(dtype).rpartition(".")[2]
        return names[dtype]

    @cached_property
    def _dtype_names(self) -> dict[Any, str]:
        return {self.dtype(name): name for name in (*self.dtypes, "bool", "int64")}

    def cast(self, array: Array, dtype: Any) -> Array:
        """`array` in one of the library's dtypes, uncopied if it has that dtype already."""
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def widen(self, array: Array) -> Array:
        """`array` in float32 if it is a 16-bit float, else as it is."""
        return self.cast(array, self.xp.float32) if self.dtype_name(array) in ("float16", "bfloat16") else array

    def copy(self, array: Array) -> Array:
        return self.xp.asarray(array, copy=True)

    def zeros(self, shape: Sequence[int], dtype: Any) -> Array:
        return self.xp.zeros(tuple(shape), dtype=dtype, device=self.device)

    def arange(self, start: int, stop: int) -> Array:
        return self.xp.arange(start, stop, dtype=self.xp.int64, device=self.device)

    def write_rows(self, buffer: Array, start: int, rows: Array) -> Array:
        """Put `rows` into `buffer` from `start` along the axis before the last, and return the buffer."""
        stop = start + rows.shape[-2]
        if not self.mutable:
            return self.xp.concat([buffer[..., :start, :], rows, buffer[..., stop:, :]], axis=-2)
        buffer[..., start:stop, :] = rows
        return buffer

    def sum_to(self, array: Array, shape: Sequence[int]) -> Array:
        """Undo broadcasting: sum `array` down to `shape`."""
        if array.shape == shape:
            return array
        padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
        axes = tuple(axis for axis, size in enumerate(padded) if size != array.shape[axis])
        total = self.cast(self.xp.sum(self.widen(array), axis=axes), array.dtype) if axes else array
        return self.xp.reshape(total, tuple(shape))

    def stabilize(self, z: Array, epsilon: float) -> Array:
        """`z + epsilon * sign(z)` with sign(0) = +1, in float32 or better."""
        z, epsilon = self.widen(z), max(epsilon, LEAST_EPSILON)
        return self.xp.where(z >= 0, z + epsilon, z - epsilon)

    def erf(self, x: Array) -> Array:
        """The error function. The array API has none, so this default goes through the host: override it."""
        host = self.to_numpy(x)
        values = np.fromiter(map(math.erf, host.ravel().tolist()), host.dtype, host.size)
        return self.from_numpy(values.reshape(host.shape))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a module stays on the same device

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
