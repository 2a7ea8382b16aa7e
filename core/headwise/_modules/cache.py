"""What a causal layer remembers of earlier tokens."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headwise._errors import ConfigError, DeviceError, ShapeError, StateError
from headwise._modules.padding import Padding
from headwise._tape import Tape
from headwise._transfer import to_numpy, upload_constant
from headwise._value import Value
from headwise.backend import Array, Backend, Past


class Cache(ABC):
    """The past of a batch of sequences, as one layer needs it. Make one with the layer's `new_cache()`."""

    def __init__(self, backend: Backend, layout: Mapping[str, object]) -> None:
        self._backend, self._layout = backend, dict(layout)
        self._offset = 0
        self._batch: int | None = None
        self._start: int | NDArray[np.int64] = 0  # the next position; (N, 1) once there have been pads
        self._arrays: tuple[Array, ...] = ()  # each has the batch as its first axis

    @property
    def offset(self) -> int:
        """How many tokens have been seen, pads included."""
        return self._offset

    @property
    def nbytes(self) -> int:
        """The size of the live entries, without spare capacity."""
        return sum(math.prod(a.shape) * int(self._backend.xp.finfo(a.dtype).bits) // 8 for a in self._live())

    def copy(self) -> Self:
        """A cache with the same past, which goes on independently."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._hold(tuple(self._backend.copy(array) for array in self._live()))
        return twin

    def __copy__(self) -> Self:
        return self.copy()  # two caches on one buffer would overwrite each other's tokens

    def select(self, rows: Any) -> Self:
        """Keep these rows of the batch, in this order; they may repeat. It works in place, and returns the cache."""
        if self._batch is None:
            raise StateError("the cache is empty, so it has no rows to select")
        index = self._backend.to_numpy(rows) if self._backend.owns(rows) else to_numpy(rows)
        if (
            index.ndim != 1
            or not index.size
            or index.dtype.kind not in "iu"
            or not 0 <= index.min() <= index.max() < self._batch
        ):
            raise ShapeError(f"rows must be one or more integers from 0 to {self._batch - 1}, got {index.tolist()}")
        self._take(index.astype(np.int64))
        return self

    @abstractmethod
    def _live(self) -> tuple[Array, ...]:
        """The part of `_arrays` that is in use."""

    def _hold(self, arrays: tuple[Array, ...]) -> None:
        """Take `arrays` as the live entries, with no spare capacity."""
        self._arrays = arrays

    def _take(self, index: NDArray[np.int64]) -> None:
        native = self._backend.from_numpy(index)
        self._hold(tuple(self._backend.xp.take(array, native, axis=0) for array in self._live()))
        self._batch = len(index)
        if isinstance(self._start, np.ndarray):
            self._start = self._start[index]

    def _admit(
        self, tape: Tape, layout: Mapping[str, object], batch: int, length: int, padding: Padding | None
    ) -> None:
        """Check that a call fits this cache, and count its tokens once the pass has succeeded."""
        if tape.backend.name != self._backend.name:
            raise DeviceError(f"cache must be on device {tape.backend.name!r}, got one on {self._backend.name!r}")
        if layout != self._layout:
            raise _MisfitError(f"cache must be made for a layer with {dict(layout)}, got one for {self._layout}")
        if self._batch not in (None, batch):
            raise ShapeError(f"x must have the cache's batch size {self._batch}, got {batch}; clear it or select rows")
        tape.cached = True
        start = self._start + (length if padding is None else padding.real.sum(axis=1, keepdims=True))

        def advance() -> None:
            self._batch, self._offset, self._start = batch, self._offset + length, start

        tape.defer(advance)


class CacheGroup(Cache):
    """The caches of a container's modules, by their names, which always hold the same tokens."""

    def __init__(self, backend: Backend, caches: Mapping[str, Cache]) -> None:
        super().__init__(backend, {})
        self.caches = dict(caches)

    @property
    def offset(self) -> int:
        return next(iter(self.caches.values())).offset

    def copy(self) -> Self:
        return type(self)(self._backend, {name: cache.copy() for name, cache in self.caches.items()})

    def select(self, rows: Any) -> Self:
        for cache in self.caches.values():
            cache.select(rows)
        return self

    def _live(self) -> tuple[Array, ...]:
        return tuple(array for cache in self.caches.values() for array in cache._live())


class _MisfitError(ShapeError, ConfigError):
    """A cache of another layer has the wrong shape or the wrong options."""


class TokenCache(Cache):
    """One entry for each token, in arrays of shape (N, heads, capacity, width) that double when they are full.

    With a window, entries that no later query can see are dropped, so the size stays O(window).
    """

    def __init__(self, backend: Backend, layout: Mapping[str, object], window: int | None = None) -> None:
        super().__init__(backend, layout)
        self._window = window
        self._first = self._stop = 0  # the live entries
        self._real: NDArray[np.bool_] | None = None  # (N, live), once there have been pads
        self._origins: NDArray[np.int64] | None = None  # (N, live) token numbers, once pads have been squeezed out

    def _live(self) -> tuple[Array, ...]:
        return tuple(array[..., self._first : self._stop, :] for array in self._arrays)

    def _hold(self, arrays: tuple[Array, ...]) -> None:
        self._arrays, self._first, self._stop = arrays, 0, arrays[0].shape[-2] if arrays else 0

    def _take(self, index: NDArray[np.int64]) -> None:
        super()._take(index)
        self._real = None if self._real is None else self._real[index]
        self._origins = None if self._origins is None else self._origins[index]

    def _real_keys(self, batch: int, length: int, padding: Padding | None) -> NDArray[np.bool_] | None:
        """Which of the live entries and `length` new tokens are real, or None if all are."""
        if self._real is None and padding is None:
            return None
        old = np.ones((batch, self._stop - self._first), bool) if self._real is None else self._real
        return np.concatenate([old, np.ones((batch, length), bool) if padding is None else padding.real], axis=1)

    def _key_origins(self, batch: int, length: int) -> NDArray[np.int64]:
        """The token number of each live entry and new token, (N, live + length)."""
        numbers = np.tile(np.arange(self._offset - (self._stop - self._first), self._offset + length), (batch, 1))
        if self._origins is not None:
            numbers[:, : self._origins.shape[1]] = self._origins
        return numbers

    def _mask_keys(self, mask: Array, batch: int, length: int) -> Array:
        """From a 4-D mask over every token so far, the columns of the live entries and the new tokens."""
        if mask.shape[3] == 1 or self._offset == self._stop - self._first:
            return mask
        xp, origins = self._backend.xp, self._key_origins(batch, length)
        mask = xp.broadcast_to(mask, (batch, *mask.shape[1:]))
        index = xp.broadcast_to(
            self._backend.from_numpy(origins)[:, None, None, :], (*mask.shape[:3], origins.shape[1])
        )
        return xp.take_along_axis(mask, index, axis=3)

    def _extend(self, tape: Tape, real: NDArray[np.bool_] | None, *new: Value) -> list[Value]:
        """The live entries followed by `new`. These go into spare capacity, and count once the pass has succeeded."""
        backend, length = self._backend, new[0].shape[-2]
        arrays, first, stop = self._arrays, self._first, self._stop
        if not arrays or stop + length > arrays[0].shape[-2]:
            first, stop = 0, stop - first
            grown = [backend.zeros((*v.shape[:-2], 2 * (stop + length), v.shape[-1]), v.data.dtype) for v in new]
            arrays = tuple(backend.write_rows(a, 0, old) for a, old in zip(grown, self._live(), strict=False)) or tuple(
                grown
            )
        arrays = tuple(backend.write_rows(array, stop, value.data) for array, value in zip(arrays, new, strict=True))
        stop += length
        origins = self._key_origins(len(real), length) if real is not None and self._window else None

        def commit() -> None:
            self._real, self._origins = real, origins
            self._settle(arrays, first, stop)

        tape.defer(commit)
        whole = [Value(array[..., first:stop, :]) for array in arrays]
        tape._extends(self, new, whole)
        return whole

    def _with_room(self) -> Past | None:
        """The buffers, for a replayed step to add one token to. None if they are full, or hold pads."""
        keys, values = self._arrays
        return (
            Past(keys, values, self._first, self._stop) if self._stop < keys.shape[-2] and self._real is None else None
        )

    def _count_in(self, past: Past) -> None:
        self._offset, self._start = self._offset + 1, self._start + 1
        self._settle((past.keys, past.values), past.first, past.stop + 1)

    def _settle(self, arrays: tuple[Array, ...], first: int, stop: int) -> None:
        self._arrays, self._first, self._stop = arrays, first, stop
        if self._window is not None and stop - first >= self._window:
            self._trim(self._window - 1)

    def _trim(self, count: int) -> None:
        """Keep the latest `count` real entries of each row."""
        backend = self._backend
        if self._real is None or self._origins is None:
            self._first = self._stop - count
            if self._arrays[0].shape[-2] > 4 * (count + 1):  # let go of a long prompt
                self._hold(tuple(backend.copy(array) for array in self._live()))
            return
        order = np.argsort(self._real, axis=1, kind="stable")  # pads first, then real tokens in order
        kept = order[:, order.shape[1] - count :]
        self._real, self._origins = (np.take_along_axis(a, kept, axis=1) for a in (self._real, self._origins))  # type: ignore[assignment]
        index, xp = upload_constant(backend, kept, "int64")[:, None, :, None], backend.xp
        shapes = [(*array.shape[:2], count, array.shape[3]) for array in self._arrays]
        pairs = zip(self._live(), shapes, strict=True)
        self._hold(tuple(xp.take_along_axis(array, xp.broadcast_to(index, shape), axis=2) for array, shape in pairs))
