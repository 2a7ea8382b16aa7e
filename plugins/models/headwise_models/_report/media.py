"""The images and sounds of an explanation, each with a map of relevance over it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise_models._arrays import Floats
from headwise_models._results.explanation import BaseExplanation
from headwise_models._results.image import ImageExplanation

_CLIPPED = 0.005  # the share of patches that may lie beyond the colour scale, so that a few do not wash out all
_NOUNS = {"image": "image", "audio": "sound"}


class Medium(NamedTuple):
    """An image with its map (rows, cols), or a sound with its (frames,).

    Attributes:
        preview: the image or the spectrogram, (height, width, 3), if it is known.
        length: a sound's, in `unit`: "s", or "frames" if its seconds are not known.
        extent: the share of the image's height and width that the map covers. Patches may stop short, or overhang.
    """

    name: str
    relevance: Floats
    preview: NDArray[np.uint8] | None
    length: float = 0.0
    unit: str = ""
    extent: tuple[float, float] = (1.0, 1.0)

    @property
    def is_image(self) -> bool:
        return self.relevance.ndim == 2

    @property
    def aspect(self) -> float:
        """An image's width over its height."""
        rows, cols = (self.relevance if self.preview is None else self.preview).shape[:2]
        return float(cols / rows)

    def place(self, index: int) -> str:
        """Where an entry of the flattened map lies."""
        if not self.is_image:
            middle = (index + 0.5) * self.length / len(self.relevance)
            return f"at {middle:.2f} s" if self.unit == "s" else f"at frame {index}"
        shape = self.relevance.shape
        row, col = (int(3 * (at + 0.5) / size) for at, size in zip(divmod(index, shape[1]), shape, strict=True))
        words = f"{('top', '', 'bottom')[row]} {('left', '', 'right')[col]}".strip()
        return f"at the {words or 'centre'}"


def media_of(e: BaseExplanation) -> list[Medium]:
    own, found = isinstance(e, ImageExplanation), []
    kinds = ["image"] * own + [each.kind for each in e.media]
    names = [
        f"the {_NOUNS[kind]}" if kinds.count(kind) == 1 else f"{_NOUNS[kind]} {kinds[: index + 1].count(kind)}"
        for index, kind in enumerate(kinds)
    ]
    if isinstance(e, ImageExplanation):
        down, across = np.multiply(e.relevance.shape, e.patch_size) / e.input_size
        is_blank = not e.picture.size or not any(e.picture.strides)  # one white pixel, where it was read from JSON
        found.append(Medium(names[0], e.relevance, None if is_blank else e.picture, extent=(down, across)))
    for name, each in zip(names[own:], e.media, strict=True):
        length = (each.seconds, "s") if each.seconds else (len(each.relevance), "frames")
        found.append(Medium(name, each.relevance, each.preview, *length))
    return found


def scales(maps: Sequence[Floats]) -> list[float]:
    """The end of each one's scale. Images share one, and so do sounds, whose curves are never clipped."""
    tops = {}
    for axes in {each.ndim for each in maps}:
        sizes = np.abs(np.concatenate([each.ravel() for each in maps if each.ndim == axes]))
        tops[axes] = float(np.quantile(sizes, 1 - _CLIPPED * (axes == 2), method="higher") or sizes.max() or 1)
    return [tops[each.ndim] for each in maps]


def sentence(medium: Medium, values: Floats) -> str:
    least, ends = (
        0.1 * np.abs(values).max(),
        (("highest", int(values.argmax()), 1), ("lowest", int(values.argmin()), -1)),
    )
    places = [
        f"{end} {medium.place(i)} ({values.flat[i]:+.3g})" for end, i, sign in ends if sign * values.flat[i] > least
    ]
    total = f"The relevance of {medium.name} adds up to {values.sum(dtype=np.float64):+.3g}"
    return f"{total}: it is {', and '.join(places)}." if places else f"{total}."
