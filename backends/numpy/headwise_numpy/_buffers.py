"""Reuses the memory of large arrays. The system takes freed memory back, and filling it anew costs a fault a page."""

import math
import operator
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise.backend import Array

_LEAST_BYTES, MOST_IDLE_BYTES = 1 << 17, 1 << 29
_CACHE_LINE = 64
_FLOAT32 = np.dtype(np.float32)

# There is no lock, since an array may die at any point of any thread; each change is one atomic step.
_idle: dict[int, list[memoryview]] = {}  # by size
_lent: dict[int, tuple[object, memoryview]] = {}  # by the id of a weak reference to the array that has the memory
_recent: deque[int] = deque(maxlen=32)  # the sizes last asked for: about two layers' worth


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`. A large array starts on a cache line, and its memory is kept once it and its views are gone."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES:
        return np.empty(shape, dtype)
    _recent.append(size)
    try:
        memory = _idle[size].pop()
    except LookupError:
        _let_go()
        fresh = np.empty(size + _CACHE_LINE, np.uint8)
        memory = fresh[-fresh.ctypes.data % _CACHE_LINE :][:size].data
    owner = np.frombuffer(memory, dtype)  # through a memoryview, so that views hold on to `owner`
    watcher = weakref.ref(owner, _keep)
    _lent[id(watcher)] = watcher, memory
    return owner.reshape(shape)


def empty_heads(shape: Sequence[int], tokens_first: bool = True) -> Array:
    """Float32 (N, H, L, D). With tokens before heads in memory, merging the heads afterwards copies nothing."""
    batch, heads, length, width = shape
    return empty((batch, length, heads, width), _FLOAT32).swapaxes(1, 2) if tokens_first else empty(shape, _FLOAT32)


def aligned_zeros(count: int) -> Array:
    """Float32 zeros that start on a cache line."""
    memory = np.zeros(count + _CACHE_LINE // 4, np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE // 4 :][:count]


def idle_bytes() -> int:
    idle = _idle.copy()
    return int(sum(map(operator.mul, idle, map(len, idle.values()))))


def _keep(watcher: object) -> None:
    _, memory = _lent.pop(id(watcher))
    if idle_bytes() + len(memory) <= MOST_IDLE_BYTES:
        _idle.setdefault(len(memory), []).append(memory)


def _let_go() -> None:
    """Free the sizes that are out of use, so that they do not add to the peak of other work."""
    for size in _idle.copy().keys() - _recent.copy():
        _idle.pop(size, None)
