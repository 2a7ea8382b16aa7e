"""A backend on array-api-strict."""

from typing import Any

import array_api_strict as xp
import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array, Backend

_ARRAY_TYPE = type(xp.asarray(0))


class ExampleBackend(Backend):
    name = "example"
    xp = xp
    device = xp.Device("device1")  # a pretend accelerator: its arrays mix with no others, and NumPy cannot read them
    mutable = False  # headwise then never assigns to an array, as a library such as JAX requires

    def owns(self, array: object) -> bool:
        return isinstance(array, _ARRAY_TYPE) and array.device == self.device

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))

    # The backend is complete here. Every kernel has a default, and overriding one is how a backend gets fast.

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        y = xp.tensordot(x, weight, axes=((x.ndim - 1,), (1,)))
        return y if bias is None else y + bias
