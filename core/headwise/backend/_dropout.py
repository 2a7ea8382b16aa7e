"""Dropout of attention weights. The mask is a hash of its indices, so any tile of it can be made at any time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headwise.backend._arrays import ArrayLibrary

_LOW_BITS = (1 << 32) - 1
_START = 0x9E3779B9


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words. Both factors are below 2^31, so no product overflows int64."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_BITS
    return x ^ (x >> 15)


@dataclass(frozen=True)
class Dropout:
    """The weight at (n, h, i, j) is kept if `state >= floor(rate * 2^32)`, and is then divided by `1 - rate`.

    `state` starts at 0x9E3779B9, and becomes `mix(state ^ word)` for each of the seed's low and high words, n, h, i
    and j. In a part of a call, n counts from `first_sample` and h from `first_head`.
    """

    rate: float
    seed: int
    first_sample: int = 0
    first_head: int = 0

    def tile(self, backend: ArrayLibrary, batch: int, heads: int, rows: range, keys: range) -> Any:
        """Boolean (batch, heads, rows, keys): true for the weights that are kept."""
        state = _mix(_mix(_START ^ (self.seed & _LOW_BITS)) ^ (self.seed >> 32))
        for first, count in ((self.first_sample, batch), (self.first_head, heads), (rows.start, len(rows))):
            state = _mix(backend.arange(first, first + count) ^ state)[..., None]
        return _mix(backend.arange(keys.start, keys.stop) ^ state) >= int(self.rate * (1 << 32))
