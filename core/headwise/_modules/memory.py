"""The second sequence of cross-attention, and a cache that can hold its keys and values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headwise._checks import has_shape
from headwise._errors import ConfigError, StateError
from headwise._modules.cache import TokenCache
from headwise._modules.padding import Padding
from headwise._ops.layout import keep_where
from headwise._tape import Tape
from headwise._transfer import upload_constant
from headwise._value import Value
from headwise.backend import Array, Backend, Visibility


@dataclass(frozen=True)
class Memory:
    """The memory of one call, checked. `value` is None once a cache holds its keys and values."""

    value: Value | None
    length: int
    padding: Padding | None

    @staticmethod
    def of(tape: Tape, memory: object, padding_mask: object, batch: int, width: int) -> Memory:
        if not isinstance(memory, Value):
            raise ConfigError(f"in wire, memory must be a value of the tape, got a {type(memory).__name__}")
        has_shape("memory", memory.shape, batch, "S", width)
        padding = Padding.of(tape.backend, padding_mask, *memory.shape[:2], name="memory_padding_mask")
        return Memory(memory, memory.shape[1], padding)

    def without_pads(self, tape: Tape) -> Value | None:
        if self.value is None or self.padding is None:
            return self.value
        return keep_where(tape, self.value, self.padding.kept)

    def visibility(self, backend: Backend, asking: NDArray[np.bool_] | None, mask: Array | None) -> Visibility:
        """Each real query, true in `asking`, sees every real token."""
        key_mask = None if self.padding is None else self.padding.kept[..., 0]
        first_key = None if asking is None else upload_constant(backend, np.where(asking, 0, self.length), "int64")
        return Visibility(mask=mask, key_mask=key_mask, first_key=first_key)


class KeyValueCache(TokenCache):
    """The keys and values of the tokens so far; or those of a memory, if its first call had one."""

    def __init__(self, backend: Backend, layout: Mapping[str, object], window: int | None = None) -> None:
        super().__init__(backend, layout, window)
        self._memory: Array | None = None  # what was projected, to tell it from another
        self._memory_padding: Padding | None = None

    def _recall(self, tape: Tape, memory: object, padding_mask: object, batch: int, width: int) -> Memory:
        """The memory of a call. After the first, it and its mask may be left out, but may not change."""
        if self._memory is None:
            if self._offset:
                raise StateError("the cache holds earlier tokens of x, so it cannot take a memory; use one for each")
            return Memory.of(tape, memory, padding_mask, batch, width)
        xp, kept, padding = tape.backend.xp, self._memory, self._memory_padding
        given = Memory.of(tape, Value(kept) if memory is None else memory, padding_mask, batch, width)
        new = kept if given.value is None else given.value.data
        same = tuple(new.shape) == tuple(kept.shape)
        if same and padding_mask is not None:
            masks = [np.True_ if each is None else each.real for each in (given.padding, padding)]
            same = np.array_equal(masks[0], masks[1])
        if same and new is not kept:
            equal = (new == kept) | (xp.isnan(new) & xp.isnan(kept))
            same = bool(xp.all(equal if padding is None else equal | ~padding.kept))
        if not same:
            raise StateError("memory or its padding mask is not the one that the cache has projected; use a new cache")
        return Memory(None, given.length, padding)

    def _keep(self, tape: Tape, memory: Memory, *projected: Value) -> None:
        def commit() -> None:
            self._hold(tuple(value.data for value in projected))
            self._memory, self._memory_padding = memory.value and memory.value.data, memory.padding

        tape.defer(commit)

    def _take(self, index: NDArray[np.int64]) -> None:
        super()._take(index)
        backend, padding = self._backend, self._memory_padding
        if self._memory is not None:
            self._memory = backend.xp.take(self._memory, backend.from_numpy(index), axis=0)
        if padding is not None:
            self._memory_padding = Padding.of(backend, padding.real[index], len(index), "S")
