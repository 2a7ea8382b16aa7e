"""Spreads independent jobs over threads, while BLAS is held at one thread so that the two do not compete."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

from threadpoolctl import ThreadpoolController

_T = TypeVar("_T")


class Workers:
    """As many as BLAS may use, so that OMP_NUM_THREADS and threadpoolctl limit them too."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas").lib_controllers
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child has none of its parent's threads

    def _reset(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="headwise")
        self.turn = threading.RLock()  # BLAS's thread count belongs to the whole process

    def count(self) -> int:
        with self.turn:
            return min((int(library.num_threads) for library in self._blas), default=1)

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

    def lend(self, task: Callable[[], None]) -> None:
        """Start `task` on the other threads, and do not wait: it must be work that the caller can finish alone."""
        for _ in range(self.count() - 1):
            self._pool.submit(task)

    @contextmanager
    def alongside(self, task: Callable[[], None], helpers: int, dismiss: Callable[[], object]) -> Iterator[None]:
        """Run `task` on so many other threads during the block. `dismiss` must make it return soon."""
        with self.turn:
            before, running = [library.num_threads for library in self._blas], []
            try:
                for library in self._blas:
                    library.set_num_threads(1)
                for _ in range(helpers):
                    running.append(self._pool.submit(copy_context().run, task))
                yield
            finally:
                dismiss()
                wait(running)
                for library, threads in zip(self._blas, before, strict=True):
                    library.set_num_threads(threads)
        for future in running:
            future.result()
