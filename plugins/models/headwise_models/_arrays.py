"""Host arrays, and the way to them from a device."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array, Backend
from headwise_models._errors import NumericError

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


def finite_on_host(backend: Backend, name: str, array: Array) -> Floats:
    host = backend.to_numpy(backend.widen(array))
    if not np.isfinite(host).all():
        raise NumericError(f"the {name} hold NaN or infinity, from an edit, damaged weights or too narrow a dtype")
    return host


def all_on_host(name: str, arrays: Sequence[tuple[Backend, Array]]) -> list[Floats]:
    """Many small arrays, in one transfer from each device."""
    by_device, found = defaultdict[Backend, list[int]](list), dict[int, Floats]()
    for index, (backend, _) in enumerate(arrays):
        by_device[backend].append(index)
    for backend, indices in by_device.items():
        own = [backend.widen(arrays[index][1]) for index in indices]
        joined = finite_on_host(backend, name, backend.xp.concat([backend.xp.reshape(x, (-1,)) for x in own]))
        parts = np.split(joined, np.cumsum([prod(x.shape) for x in own])[:-1])
        found |= {index: part.reshape(tuple(x.shape)) for index, part, x in zip(indices, parts, own, strict=True)}
    return [found[index] for index in range(len(arrays))]


def left_padded(rows: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], Flags]:
    """(N, L) ids, and a mask that is true for the real ones. Every row ends in the last column."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask
