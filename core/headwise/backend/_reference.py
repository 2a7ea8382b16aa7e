"""The `reference` device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise.backend._base import Backend
from headwise.backend._types import Array


class ReferenceBackend(Backend):
    """The plain formulas on NumPy arrays: the standard that every backend is held to."""

    name = "reference"
    xp: Any = np

    def owns(self, array: object) -> bool:
        return isinstance(array, np.ndarray)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)
