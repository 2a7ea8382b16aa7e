"""What the kernels of the NumPy backend share: its arrays and its threads."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array, NarrowWeight, ReferenceBackend, TiledBackend
from headwise_numpy._loader import LOADER
from headwise_numpy._namespace import Namespace, is_bfloat16
from headwise_numpy._threads import ThreadPool

_T = TypeVar("_T")
FLOAT32 = np.dtype(np.float32)
NOTHING = np.empty(0, np.float32)  # for a kernel, an array that is absent
shared_pool = cache(ThreadPool)


class NumpyBase(TiledBackend, ReferenceBackend):
    xp = Namespace()
    dtypes = ("float32", "float64", "bfloat16")
    mixed_precision = True

    def __init__(self) -> None:
        self._pool = shared_pool()

    def guard(self) -> AbstractContextManager[object]:
        return self._pool.within_cores()

    def synchronize(self) -> None:
        """The compiler's is the only work that goes on in the background."""
        LOADER.wait()

    def worker_count(self) -> int:
        return self._pool.count()

    def run_jobs(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        self._pool.run(work, jobs)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        np.copyto(array, value, where=where)

    def widen(self, array: Array) -> Array:
        if isinstance(array, NarrowWeight):
            return array.widened()
        return array.astype(FLOAT32) if is_bfloat16(array.dtype) else array

    def dtype_name(self, array: Array) -> str:
        return _name_of(array.dtype)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(self.widen(array))

    def erf(self, x: Array) -> Array:
        from scipy.special import erf  # slow to import, and few models need it

        return erf(x)


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def kernels_for(*arrays: Array) -> Any:
    """The compiled kernels, if there are any yet and these arrays are all float32; or else None."""
    for array in arrays:
        if array.dtype != FLOAT32:
            return None
    return LOADER.kernels()


def packed(array: Array) -> Array:
    """`array` itself, or a copy if it is not contiguous and aligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def aligned(array: Array) -> Array:
    return array if array.flags.aligned else array.copy()
