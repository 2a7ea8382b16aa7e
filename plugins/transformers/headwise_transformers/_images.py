"""Images through transformers' processors, and the way from their pixels' relevance back to the image."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headwise_models import UnsupportedModelError
from headwise_models.engine import ImageProcessor, MediaSegment, ModelInput

Floats = NDArray[np.floating[Any]]
_PREVIEW_SIDE, _MAX_CELLS = 768, 64 * 64


class PixelOrigins:
    """Where in an image each number of a processor's output comes from, however it resizes, crops, tiles or flattens.

    It is found by processing images of the same size: a black one, a white one, and a ramp along each axis.
    """

    def __init__(self, size: tuple[int, int], process: Callable[[Image.Image], Floats]) -> None:
        self._size, self._process = size, process

    @cached_property
    def found(self) -> tuple[NDArray[np.bool_], Floats, Floats]:
        """Which numbers come from this image, and for each of those its x and its y, from 0 to 1."""

        def processed(levels: Any) -> Floats:
            grey = np.broadcast_to(np.asarray(levels).astype(np.uint8), self._size[::-1])
            return self._process(Image.fromarray(np.ascontiguousarray(grey)).convert("RGB")).astype(np.float32).ravel()

        black = processed(0)
        span = processed(255) - black
        own = np.abs(span) > 0.1 * np.abs(span).max(initial=0)  # padding, and other images, do not change
        if not own.any():
            raise UnsupportedModelError("its image processor scales each image by its contents, so no map can be drawn")
        across, down = ((np.arange(side) + 0.5) * 256 / side for side in self._size)
        x, y = (((processed(ramp) - black)[own] / span[own] * 255 + 0.5) / 256 for ramp in (across, down[:, None]))
        return own, x.clip(0, 1), y.clip(0, 1)

    def to_map(self, patch: int, relevance: Mapping[str, Floats]) -> Floats:
        """(rows, cols), in the image's proportions, with cells about the size of the model's patches."""
        (own, x, y), (width, height) = self.found, self._size
        cells, values = min(max(len(x) / (3 * patch**2), 1), _MAX_CELLS), next(iter(relevance.values()))
        rows, cols = (min(max(round((cells * a / b) ** 0.5), 1), a, 128) for a, b in ((height, width), (width, height)))
        places = np.minimum(y * rows, rows - 1).astype(np.int32) * cols + np.minimum(x * cols, cols - 1).astype(
            np.int32
        )
        return np.bincount(places, values.ravel()[own], rows * cols).reshape(rows, cols).astype(values.dtype)


def image_segment(
    image: Image.Image, patch: int, process: Callable[[Image.Image], Floats], **more: Any
) -> MediaSegment:
    """For an image within a prompt, or as a source. `process` gives the pixels with another image in its place."""
    return MediaSegment(
        kind="image", preview=_preview(image), to_map=partial(PixelOrigins(image.size, process).to_map, patch), **more
    )


class WholeImageProcessor(ImageProcessor):
    """For a classifier or an embedder, whose map is over the patches of what it is given."""

    def __init__(self, processor: Any, patch: int, side: int) -> None:
        super().__init__((patch, patch), (side, side))
        self._processor = processor

    def process(self, image: Any) -> ModelInput:
        features = self._features(image)
        if "pixel_values" not in features or features["pixel_values"].ndim != 4:
            raise UnsupportedModelError(
                "its image processor gives no pixel_values of shape (N, channels, height, width)"
            )
        _, x, y = PixelOrigins(image.size, lambda other: self._features(other)["pixel_values"][:, :1]).found
        left, top, right, bottom = (float(np.round(at * 64) / 64) for at in (x.min(), y.min(), x.max(), y.max()))
        right, bottom = max(right, left + 1 / 64), max(bottom, top + 1 / 64)
        seen = image.crop(
            (
                int(left * image.width),
                int(top * image.height),
                int(np.ceil(right * image.width)),
                int(np.ceil(bottom * image.height)),
            )
        )
        return ModelInput(
            (
                MediaSegment(
                    kind="image", preview=_preview(seen), to_map=self._by_patch, box=(left, top, right, bottom)
                ),
            ),
            features,
        )

    def _features(self, image: Any) -> dict[str, Any]:
        return as_arrays(self._processor(images=[image], return_tensors="pt"))

    def _by_patch(self, relevance: Mapping[str, Floats]) -> Floats:
        pixels = relevance["pixel_values"].sum(axis=0)
        for axis, side in enumerate(self.patch_size):
            pixels = np.add.reduceat(pixels, np.arange(0, pixels.shape[axis] - side + 1, side), axis=axis)
        return np.asarray(pixels)


def as_arrays(features: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.numpy() if hasattr(value, "numpy") else np.asarray(value)
        for name, value in features.items()
        if value is not None
    }


def _preview(image: Image.Image) -> NDArray[np.uint8]:
    small = image.copy()
    small.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return np.asarray(small)
