"""Spreads independent jobs over threads, while BLAS is held at one thread so that the two do not compete."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from typing import TypeVar

from headwise_numpy._blas import Blas
from headwise_numpy._cores import usable_cores

_T = TypeVar("_T")


class Workers:
    """One for each usable core, but no more than BLAS may use: OMP_NUM_THREADS and threadpoolctl limit them too."""

    def __init__(self) -> None:
        self._blas = Blas()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child has none of its parent's threads

    def _reset(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="headwise")
        self.turn = threading.RLock()  # BLAS's thread count may belong to the whole process

    def count(self) -> int:
        with self.turn:
            return min([usable_cores(), *self._blas.counts()])

    def within_cores(self) -> AbstractContextManager[object]:
        """A block in which BLAS has no more threads than there are cores. Any more would spin, waiting for the rest."""
        most = max(self._blas.counts(), default=1)
        return self._capped(cores) if most > 1 and most > (cores := usable_cores()) else nullcontext()

    @contextmanager
    def _capped(self, threads: int) -> Iterator[None]:
        held = ExitStack()
        try:
            with self.turn:
                held.enter_context(self._blas.at_most(threads))
            yield
        finally:
            with self.turn:
                held.close()

    def run(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        """Call `work` on each job. It must not call back into this class."""
        helpers = min(self.count(), len(jobs)) - 1 if len(jobs) > 1 else 0
        queue = iter(jobs)

        def drain() -> None:
            for job in queue:
                work(job)

        if not helpers:
            return drain()
        # After an error or an interrupt, the helpers are left nothing more.
        with self.alongside(drain, helpers, lambda: deque(queue, 0)):
            return drain()

    def lend(self, task: Callable[[], None], most: int = sys.maxsize) -> None:
        """Start `task` on the other threads, and do not wait: it must be work that the caller can finish alone."""
        for _ in range(min(self.count() - 1, most)):
            self._pool.submit(task)

    @contextmanager
    def alongside(self, task: Callable[[], None], helpers: int, dismiss: Callable[[], object]) -> Iterator[None]:
        """Run `task` on so many other threads during the block. `dismiss` must make it return soon."""

        def alone() -> None:
            with self._blas.at_most(1):
                task()

        running = []
        with self.turn, self._blas.at_most(1):
            try:
                for _ in range(helpers):
                    running.append(self._pool.submit(copy_context().run, alone))
                yield
            finally:
                dismiss()
                wait(running)
        for future in running:
            future.result()
