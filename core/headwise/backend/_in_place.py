"""What the shared fast algorithms ask of a backend."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from headwise.backend._base import Backend
from headwise.backend._types import Array

_T = TypeVar("_T")


class InPlaceBackend(Backend):
    def worker_count(self) -> int:
        """How many jobs `run_jobs` runs at once."""
        return 1

    def run_jobs(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        """Call `work` on every job. The jobs are independent."""
        for job in jobs:
            work(job)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        """Set `array` to `value` in place, wherever the boolean array `where`, which broadcasts, is true."""
        array[...] = self.xp.where(where, value, array)
