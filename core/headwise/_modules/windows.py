"""The geometry of shifted windows (Liu et al. 2021), along one axis or two.

A grid is filled up to a multiple of the window, rolled by `-shift`, and cut into windows, in that order. All three
are one gather, whose index is worked out on the host.
"""

import math
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise._checks import whole_number
from headwise._errors import ConfigError, ShapeError
from headwise._modules.padding import Padding
from headwise._ops.gather import NOWHERE, GatherOp
from headwise._ops.layout import permute, reshape
from headwise._tape import Tape
from headwise._transfer import upload_constant
from headwise._value import Value
from headwise.backend import Backend, Visibility

Extent: TypeAlias = int | tuple[int, int]


@dataclass(frozen=True)
class Window:
    """A checked size and shift, each with one entry for each axis."""

    size: tuple[int, ...]
    shift: tuple[int, ...]

    @classmethod
    def of(cls, window_size: object, shift: object) -> Self:
        if isinstance(window_size, tuple | list) and len(window_size) != 2:
            raise ConfigError(f"window_size must be an integer or a pair (rows, cols), got {window_size!r}")
        sizes = window_size if isinstance(window_size, tuple | list) else [window_size]
        size = tuple(whole_number("window_size", side) for side in sizes)
        if isinstance(shift, tuple | list) and not len(shift) == len(size) == 2:
            raise ConfigError(f"shift must be an integer, or a pair if window_size is one, got {shift!r}")
        steps = shift if isinstance(shift, tuple | list) else [shift] * len(size)
        window = cls(size, tuple(whole_number("shift", step, 0) for step in steps))
        if any(step >= side for step, side in zip(window.shift, size, strict=True)):
            raise ConfigError(f"shift must be less than window_size ({window_size!r}), got {shift!r}")
        return window

    @property
    def area(self) -> int:
        return math.prod(self.size)

    @property
    def offset_count(self) -> int:
        """How many different offsets there are between two places in a window."""
        return math.prod(2 * side - 1 for side in self.size)

    def spread(self, tape: Tape, table: Value) -> Value:
        """(offsets, H) -> (1, H, area, area): for each query and key, the row of `query - key`, counted row-major."""
        area, places = self.area, np.indices(self.size).reshape(len(self.size), -1)
        offsets = [along[:, None] - along + side - 1 for along, side in zip(places, self.size, strict=True)]
        rows = np.ravel_multi_index(offsets, [2 * side - 1 for side in self.size])
        readers = np.full((self.offset_count, area), NOWHERE)
        readers[rows, np.arange(area)[:, None]] = np.arange(area * area).reshape(area, area)
        by_head = tape.apply(None, GatherOp(1, rows.ravel(), readers), permute(tape, table, 1, 0))
        return reshape(tape, by_head, 1, -1, area, area)


class Partition:
    """The windows of a batch of grids. They run as a batch of `N * windows` short sequences.

    The places that `pad` adds are called filler, to tell them from the pads of a padding mask.
    """

    def __init__(self, window: Window, batch: int, grid: tuple[int, ...], pad: bool) -> None:
        self.window, self.batch, self.grid = window, batch, grid
        counts = [-(-length // side) for length, side in zip(grid, window.size, strict=True)]
        full = [count * side for count, side in zip(counts, window.size, strict=True)]
        if tuple(full) != grid and not pad:
            found = f"the length {grid[0]}" if len(grid) == 1 else f"the grid {grid}"
            size = window.size[0] if len(grid) == 1 else window.size
            raise ShapeError(f"{found} must be a multiple of window_size {size}, or else pass pad=True")
        tokens = np.full(full, NOWHERE)
        tokens[tuple(map(slice, grid))] = np.arange(math.prod(grid)).reshape(grid)
        self._sources = self._cut(tokens)  # (windows, area): the token in each place
        flat = self._sources.ravel()
        places = np.flatnonzero(flat != NOWHERE)
        self._places = np.empty_like(places)
        self._places[flat[places]] = places
        self._moves = not np.array_equal(flat, np.arange(flat.size))
        # Bit a says whether a place came round the seam of axis a.
        wrapped = zip(np.indices(full, sparse=True), window.shift, strict=True)
        self._regions = self._cut(np.asarray(sum((along < step) << a for a, (along, step) in enumerate(wrapped))))

    def split(self, tape: Tape, x: Value) -> Value:
        """(N, *grid, ...) -> (N * windows, area, ...), with zeros as filler."""
        rest, self._axes = x.shape[1 + len(self.grid) :], x._stage.axes
        x = self._move(tape, reshape(tape, x, self.batch, -1, *rest), self._sources.ravel(), self._places)
        return reshape(tape, x, -1, self.window.area, *rest, axes=("windows", "places", "width") if self._axes else ())

    def join(self, tape: Tape, x: Value) -> Value:
        """The reverse of `split`."""
        rest = x.shape[2:]
        x = self._move(tape, reshape(tape, x, self.batch, -1, *rest), self._places, self._sources.ravel())
        return reshape(tape, x, self.batch, *self.grid, *rest, axes=self._axes)

    def visibility(
        self, backend: Backend, padding: Padding | None, mask_wrapped: bool, mask_filler: bool = True
    ) -> Visibility:
        """What each query sees in its window. The mask has `area` entries for each token, so it is linear too."""
        mask = None
        if mask_wrapped and any(self.window.shift):
            regions = upload_constant(backend, np.tile(self._regions, (self.batch, 1)), "int64")
            mask = regions[:, None, :, None] == regions[:, None, None, :]
        real = np.ones((self.batch, self._places.size), bool) if padding is None else padding.real
        seen = np.where(self._sources == NOWHERE, not mask_filler, real.reshape(self.batch, -1)[:, self._sources])
        key_mask = None if seen.all() else upload_constant(backend, seen.reshape(-1, self.window.area))
        return Visibility(mask=mask, key_mask=key_mask)

    def _move(self, tape: Tape, x: Value, sources: NDArray[np.int64], readers: NDArray[np.int64]) -> Value:
        return tape.apply(None, GatherOp(1, sources, readers[:, None]), x) if self._moves else x

    def _cut(self, full: NDArray[np.int64]) -> NDArray[np.int64]:
        """A filled grid -> (windows, area)."""
        axes = full.ndim
        rolled = np.roll(full, [-step for step in self.window.shift], range(axes))
        pairs = [n for length, side in zip(full.shape, self.window.size, strict=True) for n in (length // side, side)]
        windows_first = [*range(0, 2 * axes, 2), *range(1, 2 * axes, 2)]
        return rolled.reshape(pairs).transpose(windows_first).reshape(-1, self.window.area)
