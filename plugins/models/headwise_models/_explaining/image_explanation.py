"""The result of explaining a picture's label."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headwise.services import PathLike, replacing
from headwise_models._explaining.explanation import Account
from headwise_models._explaining.scores import Floats
from headwise_models._explaining.showing import views
from headwise_models._explaining.storing import FORMAT_VERSION, KINDS, check_stored, plain, rebuilt


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageExplanation:
    """The evidence for one label. Fields that are not listed here are those of `Explanation`.

    Attributes:
        relevance: how much each patch adds to `score`, (rows, cols). It is not normalised.
        patch_size, input_size: (height, width) in pixels, of a patch and of what the model was given.
        layer_relevance: the relevance on each block's output, (layers, rows, cols). A merged token's is spread evenly
            over its patches, and a class token's is left out.
        gamma: that of the linear layers' rule.
        account: its `tokens` is what reached the patches.
        picture: the part of the picture that the model saw, in its own proportions, (height, width, 3).
    """

    model: str
    relevance: Floats = field(repr=False)
    patch_size: tuple[int, int]
    input_size: tuple[int, int]
    target: str
    target_id: int
    probability: float
    score: float
    score_kind: str
    contrast: str | None
    contrast_id: int | None
    prediction: str
    prediction_id: int
    attention: str
    gamma: float
    account: Account
    layer_relevance: Floats = field(repr=False)
    head_relevance: Floats = field(repr=False)
    head_counts: list[int] = field(repr=False)
    picture: NDArray[np.uint8] = field(repr=False)
    rivals: list[tuple[str, float]] = field(default_factory=list, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Every field but `picture` as plain Python values, with the version of this format."""
        values = {member.name: getattr(self, member.name) for member in fields(self) if member.name != "picture"}
        return {"format_version": FORMAT_VERSION} | {name: plain(value) for name, value in values.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read what `to_dict` gave. That holds no picture, so a white one takes its place."""
        check_stored(stored)
        bare = rebuilt(cls, stored, picture=None)
        return replace(bare, picture=np.broadcast_to(np.uint8(255), (*bare.input_size, 3)))

    def save_png(self, path: PathLike) -> None:
        """Draw the picture, and beside it the relevance over the picture, atomically."""
        png = self._repr_png_()
        with replacing(path) as draft:
            draft.write_bytes(png)

    def _repr_png_(self) -> bytes:
        return bytes(views().png(self))


KINDS["patch_size"] = ImageExplanation
