"""The thread count of whichever BLAS NumPy uses.

With OpenBLAS's own threads it belongs to the process. With MKL, OpenMP and Accelerate it belongs to the thread that
sets it, so each thread that calls BLAS must set it.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from threadpoolctl import ThreadpoolController

_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_SINGLE_THREADED = 1  # Accelerate's one alternative to choosing for itself
_VARIABLES = ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS")


class Blas:
    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._accelerate = _accelerate()

    def counts(self) -> list[int]:
        """What each library may use. Accelerate cannot be asked, so without another the environment speaks for it."""
        if libraries := self._controller.lib_controllers:
            return [library.num_threads or 1 for library in libraries]
        settings = (os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES)
        return [int(setting) for setting in settings if setting.isdecimal() and int(setting)]

    @contextmanager
    def at_most(self, threads: int) -> Iterator[None]:
        """The libraries are not set one by one, since threadpoolctl would then ignore every other thread for good."""
        counts = self.counts()
        with (
            self._controller.limit(limits=min(threads, *counts)) if max(counts, default=1) > threads else nullcontext()
        ):
            if threads > 1 or self._accelerate is None:
                yield
                return
            before = self._accelerate.BLASGetThreading()
            self._accelerate.BLASSetThreading(_SINGLE_THREADED)
            try:
                yield
            finally:
                self._accelerate.BLASSetThreading(before)


def _accelerate() -> Any:
    """Apple's library, which has the switch from macOS 15 on. threadpoolctl does not know it."""
    library = ctypes.CDLL(_ACCELERATE) if sys.platform == "darwin" else None
    return library if hasattr(library, "BLASSetThreading") else None
