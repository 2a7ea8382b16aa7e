"""Padding masks, and what follows from them: the positions of tokens and the keys that they see.

This bookkeeping is done on the host. It is a few integers for each token, and it decides the sizes of arrays.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headwise._checks import boolean_array, causal_window, has_shape
from headwise._ops.attention import AttentionOp
from headwise._tape import Tape
from headwise.backend import Array, Backend, Visibility


@dataclass(frozen=True)
class Padding:
    """A checked padding mask that has at least one pad. A model makes one, and hands it to every layer."""

    real: NDArray[np.bool_]  # (N, L)
    kept: Array  # the same on the device, (N, L, 1)

    @staticmethod
    def of(backend: Backend, padding_mask: object, *shape: int) -> Padding | None:
        """Check a caller's mask against `shape`. A mask with no pads gives None, as no mask does."""
        if padding_mask is None or isinstance(padding_mask, Padding):
            return padding_mask
        native = boolean_array("padding_mask", padding_mask, backend)
        has_shape("padding_mask", native.shape, *shape)
        from_host = isinstance(padding_mask, list | tuple | np.ndarray)
        real = np.array(padding_mask if from_host else backend.to_numpy(native))
        return None if real.all() else Padding(real, backend.from_numpy(real[..., None]))

    @property
    def positions(self) -> NDArray[np.int64]:
        """Each token's count of real tokens before it, (N, L); 0 at a pad."""
        return token_positions(self.real.shape[1], self, 0)


def token_positions(length: int, padding: Padding | None, start: int | NDArray[np.int64]) -> NDArray[np.int64]:
    """Each token's count of real tokens before it, (L,) or (N, L). `start` is that count for the first, or (N, 1)."""
    if padding is None:
        return start + np.arange(length)
    return np.where(padding.real, start + np.cumsum(padding.real, axis=1) - 1, 0)


def attention_over(
    tape: Tape, padding: Padding | None, scale: float, *, causal: bool = False, window: int | None = None
) -> AttentionOp:
    """The op of self-attention in which pads are neither seen nor counted."""
    real, count = (None, 0) if padding is None else (padding.real, padding.real.shape[1])
    return AttentionOp(scale, padded_visibility(tape.backend, real, count, causal, causal_window(window, causal), None))


def padded_visibility(
    backend: Backend, real: NDArray[np.bool_] | None, query_count: int, causal: bool, window: int | None, mask: Array
) -> Visibility:
    """What the last `query_count` of some tokens see, when pads (false in `real`) are neither seen nor counted."""
    if real is None:
        return Visibility(causal, window, mask)
    key_count = real.shape[1]
    first = np.zeros((len(real), query_count), np.int64)
    asking = real[:, -query_count:]
    if window is not None:
        ranks = np.cumsum(real, axis=1)
        first = np.stack([np.searchsorted(row, np.maximum(row[-query_count:] - window, 0) + 1) for row in ranks])
        # The kernels' window counts pads too: the widest that any query needs, so that tiles can still be skipped.
        window = int(np.max(np.arange(key_count - query_count, key_count) - first, where=asking, initial=0)) + 1
    first_key = backend.from_numpy(np.where(asking, first, key_count), "int64")
    return Visibility(causal, window, mask, backend.from_numpy(real), first_key)
