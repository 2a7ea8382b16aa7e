"""The head of an embedder: how alike two embeddings are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise_models._arrays import Floats
from headwise_models._errors import NumericError, PromptError
from headwise_models._heads.base import Head, Score, ScoreRequest
from headwise_models._inputs import ModelInput


class SimilarityHead(Head):
    """Each embedding gets half of the similarity, with the other one and both lengths held constant."""

    noun, arguments, required, compares = "similarity", (), ("pair",), True

    def __init__(self, similarity_fn_name: str = "cosine") -> None:
        self._kind = similarity_fn_name

    def request(self, *inputs: ModelInput, **_: Any) -> ScoreRequest:
        if self._kind not in ("cosine", "dot"):
            raise ConfigError(
                f"this checkpoint's similarity_fn_name is {self._kind!r}; only cosine and dot can be explained"
            )
        for name, each in zip(("the prompt", "pair"), inputs, strict=True):
            if not each.features and all(each.tokens.is_template or ()):
                raise PromptError(f"{name} is empty")
        return ScoreRequest(self, inputs)

    def score(self, request: ScoreRequest, outputs: Sequence[Floats], kind: str | None) -> Score:
        first, second = outputs
        if not (lengths := np.linalg.norm(first) * np.linalg.norm(second) if self._kind == "cosine" else 1.0):
            raise NumericError("an embedding is all zeros, so it has no direction to compare")
        value, weights = float((first * second).sum() / lengths), [second / lengths / 2, first / lengths / 2]
        return Score(request=request, kind=self._kind, value=value, weights=weights)

    def name(self, index: int, model_input: ModelInput) -> str:
        return self.noun
