"""How a vision model cuts pixels into patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from headwise import ShapeError
from headwise._internal.checks import has_shape, whole_number
from headwise.backend import Array, Backend
from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.table import Stored
from headwise_models._errors import CheckpointError


def sides(name: str, value: object) -> tuple[int, int]:
    """(rows, cols), from a pair or from the side of a square."""
    pair = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    return whole_number(name, pair[0]), whole_number(name, pair[1])


@dataclass(frozen=True)
class Patching:
    """A convolution whose stride is its size is a linear layer on flattened patches.

    Attributes:
        image, patch: (rows, cols) in pixels.
        least: None if the model takes only the size `image`; else the least side that it takes.
        fills: whether a part of a patch at the edge is filled up with zeros, or else dropped.
    """

    channels: int
    image: tuple[int, int]
    patch: tuple[int, int]
    least: tuple[int, int] | None = None
    fills: bool = False

    @classmethod
    def read(cls, config: Config, patch: int) -> Self:
        config.require("num_channels", 1, 3)
        image_size, patch_size = (sides(k, config.get(k, v)) for k, v in (("image_size", 224), ("patch_size", patch)))
        if image_size[0] < patch_size[0] or image_size[1] < patch_size[1]:
            raise CheckpointError(f"patch_size {patch_size} must fit in image_size {image_size}")
        return cls(config.size("num_channels", 3), image_size, patch_size)

    @property
    def width(self) -> int:
        return self.channels * self.patch[0] * self.patch[1]

    def grid(self, size: Sequence[int]) -> tuple[int, int]:
        rows, cols = (-(-n // side) if self.fills else n // side for n, side in zip(size, self.patch, strict=True))
        return rows, cols

    def projection(self, name: str) -> Stored:
        """The table's entry for a `Linear` that is stored as the convolution `name`."""
        return Stored(name, row=(self.channels, *self.patch))

    def cut(self, backend: Backend, pixels: Array) -> Array:
        """(N, channels, height, width) -> (N, rows, cols, channels x patch)."""
        xp, size = backend.xp, tuple(pixels.shape[2:])
        has_shape("pixels", pixels.shape, "N", self.channels, *(("height", "width") if self.least else self.image))
        if self.least and (size[0] < self.least[0] or size[1] < self.least[1]):
            raise ShapeError(f"pixels must be at least {self.least} in size, for the last stage's window, got {size}")
        grid = self.grid(size)
        for axis, count, side in zip((2, 3), grid, self.patch, strict=True):
            if (short := count * side - pixels.shape[axis]) > 0:
                zeros = backend.zeros((*pixels.shape[:axis], short, *pixels.shape[axis + 1 :]), pixels.dtype)
                pixels = xp.concat([pixels, zeros], axis=axis)
        whole = pixels[:, :, : grid[0] * self.patch[0], : grid[1] * self.patch[1]]
        split = xp.reshape(whole, (-1, self.channels, grid[0], self.patch[0], grid[1], self.patch[1]))
        return xp.reshape(xp.permute_dims(split, (0, 2, 4, 1, 3, 5)), (-1, *grid, self.width))
