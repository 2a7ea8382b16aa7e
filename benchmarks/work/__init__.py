"""The work that is measured. Each function prepares its work, and returns a function that does it once.

What that returns is the answer, which must agree with the peer's. Libraries are imported inside the functions, so
that a process loads only its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Work = Callable[[], Any]


class Timed(NamedTuple):
    """What work returns if only a part of it counts."""

    seconds: float
    answer: Any


def normal(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
