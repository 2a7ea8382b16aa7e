"""The NumPy backend."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from headwise.backend import Array, ReferenceBackend, TiledBackend
from headwise_numpy._threads import Workers

_T = TypeVar("_T")


class NumpyBackend(TiledBackend, ReferenceBackend):
    """Tiled attention, in place, with heads spread over threads."""

    name = "numpy"

    def __init__(self) -> None:
        self._workers = Workers()

    def worker_count(self) -> int:
        return self._workers.count()

    def run_jobs(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        self._workers.run(work, jobs)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        np.copyto(array, value, where=where)

    def erf(self, x: Array) -> Array:
        from scipy.special import erf  # slow to import, and few models need it

        return erf(x)
