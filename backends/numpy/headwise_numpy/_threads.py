"""The one pool of threads, for compiled kernels and for jobs in Python."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from enum import IntEnum
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from headwise_numpy._blas import Blas
from headwise_numpy._cores import usable_cores

_T = TypeVar("_T")
_LEAST_SHARED_WORK = 1 << 19  # multiply-adds or the like; less does not repay waking a thread
_COUNT_LASTS = 0.02  # seconds; asking for the limits takes longer than a small kernel
_NO_LIMIT = nullcontext()


class Board(IntEnum):
    """The places in an array of int64 through which a compiled kernel finds helpers: see `_compiled.team`."""

    HELPERS = 0  # how many of the pool's threads may take part
    WATCHING = 1
    RECALLS = 2  # a change sends the watching threads back to Python
    POSTED = 3  # the number of the call that is open, or 0
    FUNCTION = 4
    ARGUMENTS = 5
    MEMBERS = 16
    FAILED = 17
    OWNED = 32
    CALLS = 33


class ThreadPool:
    """One thread for each usable core, but no more than BLAS may use: OMP_NUM_THREADS and threadpoolctl limit them too.

    The caller is one of them, and can always finish alone. The others are daemons, and wait in compiled code for a few
    milliseconds after each kernel, since waking a thread takes longer than many kernels do.
    """

    def __init__(self) -> None:
        self._blas = Blas()
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child has none of its parent's threads

    def _reset(self) -> None:
        self._tasks = SimpleQueue[Callable[[], object]]()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()  # BLAS's thread count may belong to the whole process
        self._board = np.zeros(max(Board) + 1, np.int64)
        self._counters, self._address = self._board.data, self._board.ctypes.data
        self._counted_at, self._cores, self._blas_has_too_many = -math.inf, 1, False

    def count(self) -> int:
        with self._lock:
            self._cores, limits = usable_cores(), self._blas.counts()
            count, self._blas_has_too_many = min([self._cores, *limits]), max(limits, default=1) > self._cores
            self._counters[Board.HELPERS], self._counted_at = count - 1, monotonic()
        return count

    @property
    def latest_count(self) -> int:
        return self._counters[Board.HELPERS] + 1

    def board(self, kernels: Any, work: int) -> int:
        """The first argument of a compiled kernel. For enough `work`, it wakes the threads that are asleep."""
        if monotonic() - self._counted_at > _COUNT_LASTS:
            self.count()
        counters = self._counters
        if counters[1] < counters[0] and work >= _LEAST_SHARED_WORK:  # WATCHING and HELPERS
            asleep = self._start(counters[Board.HELPERS]) - counters[Board.WATCHING] - self._tasks.qsize()
            for _ in range(asleep):
                self._tasks.put(partial(kernels.team.watch, self._board))
        return self._address

    def within_cores(self) -> AbstractContextManager[object]:
        """A block in which BLAS has no more threads than there are cores. Any more would spin, waiting for the rest."""
        if monotonic() - self._counted_at > _COUNT_LASTS:
            self.count()
        return self._capped() if self._blas_has_too_many else _NO_LIMIT

    @contextmanager
    def _capped(self) -> Iterator[None]:
        held = ExitStack()
        try:
            with self._lock:
                held.enter_context(self._blas.at_most(self._cores))
                self._blas_has_too_many = False
            yield
        finally:
            with self._lock:
                held.close()
                self._counted_at = -math.inf

    def run(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        """Call `work` on each job, with BLAS held at one thread. It must not call back into this class."""
        helpers = self._start(min(self.count(), len(jobs)) - 1) if len(jobs) > 1 else 0
        queue = iter(jobs)

        def drain() -> None:
            for job in queue:
                work(job)

        def help_with(future: Future[None]) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    with self._blas.at_most(1):
                        drain()
                    future.set_result(None)
                except BaseException as error:
                    future.set_exception(error)

        if not helpers:
            return drain()
        futures = [Future[None]() for _ in range(helpers)]
        with self._lock, self._blas.at_most(1):
            try:
                for future in futures:
                    self._tasks.put(partial(copy_context().run, help_with, future))
                self._counters[Board.RECALLS] += 1
                drain()
            finally:
                deque(queue, 0)  # after an error or an interrupt, the helpers are left nothing more
                started = wait([future for future in futures if not future.cancel()]).done
        for future in started:
            future.result()
        return None

    def _start(self, count: int) -> int:
        """Have `count` threads if possible, and return how many of them there are."""
        with self._lock, suppress(RuntimeError):  # none can start at the process's limit, or once Python is ending
            while len(self._threads) < count:
                thread = threading.Thread(target=_serve, args=(self._tasks,), name="headwise", daemon=True)
                thread.start()
                self._threads.append(thread)
        return min(count, len(self._threads))


def _serve(tasks: SimpleQueue[Callable[[], object]]) -> None:
    while True:
        tasks.get()()
