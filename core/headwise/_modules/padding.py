"""Padding masks, and what follows from them: the positions of tokens and the keys that they see.

This bookkeeping is done on the host. It is a few integers for each token, and it decides the sizes of arrays.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from headwise._checks import Window, attention_window, boolean_array, has_shape, positive_number, window_band
from headwise._ops.attention import AttentionOp
from headwise._tape import Tape
from headwise._transfer import upload_constant
from headwise.backend import Array, Backend, Visibility


@dataclass(frozen=True)
class Padding:
    """A checked padding mask that has at least one pad. A model makes one, and hands it to every layer."""

    real: NDArray[np.bool_]  # (N, L)
    kept: Array  # the same on the device, (N, L, 1)

    @staticmethod
    def of(backend: Backend, padding_mask: object, *shape: int | str, name: str = "padding_mask") -> Padding | None:
        """Check a caller's mask against `shape`. A mask with no pads gives None, as no mask does."""
        if padding_mask is None or isinstance(padding_mask, Padding):
            return padding_mask
        native = boolean_array(name, padding_mask, backend)
        has_shape(name, native.shape, *shape)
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
    tape: Tape,
    padding: Padding | None,
    scale: float,
    *,
    causal: bool = False,
    window: Window = None,
    softcap: float | None = None,
) -> AttentionOp:
    """The op of self-attention in which pads are neither seen nor counted."""
    real, count = (None, 0) if padding is None else (padding.real, padding.real.shape[1])
    visibility = padded_visibility(tape.backend, real, count, causal, attention_window(window, causal), None)
    return AttentionOp(scale, visibility, softcap=None if softcap is None else positive_number("softcap", softcap))


def padded_visibility(
    backend: Backend, real: NDArray[np.bool_] | None, query_count: int, causal: bool, window: Window, mask: Array
) -> Visibility:
    """What the last `query_count` of some tokens see, when pads (false in `real`) are neither seen nor counted."""
    band = window_band(window, causal)
    if real is None:
        return band if mask is None else replace(band, mask=mask)
    key_count, asking = real.shape[1], real[:, -query_count:]
    own, ranks = np.arange(key_count - query_count, key_count), np.cumsum(real, axis=1)

    def key_at(distance: int) -> NDArray[np.int64]:
        """For each query, the real key that lies so many real keys on, or else the first or the last of them."""
        distance = max(min(distance, key_count), -key_count)
        return np.stack([np.searchsorted(row, np.clip(row[-query_count:] + distance, 1, row[-1])) for row in ranks])

    # The kernels' band counts pads too: it is the widest that any query needs, so that tiles can still be skipped.
    first, behind, ahead, last_key = np.zeros(asking.shape, np.int64), None, None, None
    if band.window is not None:
        first = key_at(1 - band.window)
        behind = int(np.max(own - first, where=asking, initial=0)) + 1
    if band.ahead is not None:
        last = key_at(band.ahead)
        ahead, last_key = int(np.max(last - own, where=asking, initial=0)), upload_constant(backend, last, "int64")
    first_key = upload_constant(backend, np.where(asking, first, key_count), "int64")
    return Visibility(band.causal, behind, mask, upload_constant(backend, real), first_key, ahead, last_key)
