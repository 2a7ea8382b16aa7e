"""The result of explaining a model that reads only an image."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from headwise_models._arrays import Floats
from headwise_models._results.codec import NOT_STORED
from headwise_models._results.explanation import Explanation
from headwise_models._results.views import plot


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ImageExplanation(Explanation):
    """An `Explanation` whose places are patches. It has no tokens, and `media` holds only a second image, if any.

    Attributes:
        relevance: how much each patch adds to `score`, (rows, cols).
        patch_size, input_size: (height, width) in pixels, of a patch and of what the model was given.
        layer_relevance: (layers, rows, cols). A merged token's is spread evenly over its patches, and a class token's
            is left out.
        account: its `tokens` is what reached the patches.
        picture: the part of the image that the model saw, in its own proportions, (height, width, 3). JSON leaves it
            out, so a white one then takes its place.
        box: where that part lies, (left, top, right, bottom), as shares of the image as it was given.
    """

    patch_size: tuple[int, int]
    input_size: tuple[int, int]
    box: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    picture: NDArray[np.uint8] = field(default_factory=lambda: np.zeros((0, 0, 3), np.uint8), metadata=NOT_STORED)

    _own_key: ClassVar[str] = "patch_size"

    @property
    def image_relevance(self) -> Floats:
        """`relevance`, with zeros for what a crop left out, to the nearest patch."""
        (left, top, right, bottom), (rows, cols) = self.box, self.relevance.shape
        sides = ((rows / (bottom - top), top, bottom), (cols / (right - left), left, right))
        return np.pad(
            self.relevance, [(max(round(n * low), 0), max(round(n * (1 - high)), 0)) for n, low, high in sides]
        )

    def _validated(self) -> Self:
        return replace(super()._validated(), picture=np.broadcast_to(np.uint8(255), (*self.input_size, 3)))

    def _repr_png_(self) -> bytes:
        return plot(self)
