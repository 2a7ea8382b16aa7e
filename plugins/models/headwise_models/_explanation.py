"""The result of explaining one prediction."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation:
    """Attributes:
    tokens: the text of each prompt token. A character that spans tokens goes to the first; the others are empty.
    token_ids: their ids.
    relevance: how much each token adds to `score`, (L,). It is not normalised.
    target, target_id: the token that is explained.
    probability: the model's probability of that token.
    score: the number that is explained.
    score_kind: "centered", "logit" or "contrast".
    contrast, contrast_id: the token whose logit is subtracted, if any.
    prediction, prediction_id: the model's most likely token.
    attention: the rule, "attnlrp" or "cplrp".
    """

    tokens: list[str]
    token_ids: list[int]
    relevance: NDArray[np.floating[Any]]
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

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain Python values, with the version of this format. `explain --json` prints it."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"format_version": 1} | {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}
