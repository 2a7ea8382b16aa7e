"""The result of explaining a continuation of several tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from headwise_models._errors import PromptError
from headwise_models._explaining.explanation import Account, Evidence, Explanation, check_same_tokens
from headwise_models._explaining.scores import Floats
from headwise_models._explaining.storing import KINDS


@dataclass(frozen=True, kw_only=True, eq=False)
class AnswerExplanation(Evidence):
    """The evidence for a whole answer. `score` is the sum of its tokens' scores, and so is every relevance.

    `tokens` are those that can be evidence: the prompt, and then the answer without its last token.

    Attributes:
        prompt_length: how many of `tokens` are the prompt's.
        answer_tokens, answer_ids: the text and the id of each token of the answer.
        probabilities: the model's probability of each, given those before it, (A,).
        steps: an `Explanation` for each, or None if the answer was explained as one span.
        contrast: the text of the answer whose score is subtracted, if any. `tokens` are then the prompt's alone.
    """

    prompt_length: int
    answer_tokens: list[str]
    answer_ids: list[int] = field(repr=False)
    probabilities: Floats = field(repr=False)
    steps: list[Explanation] | None = field(repr=False)
    contrast: str | None = None

    @property
    def answer(self) -> str:
        return "".join(self.answer_tokens)

    @property
    def matrix(self) -> Floats | None:
        """(A, L): row i is the relevance of each token for the answer's token i, and zero from that token on."""
        return None if self.steps is None else stacked([step.relevance for step in self.steps], len(self.tokens))

    def __sub__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        check_same_tokens(*(e.tokens[: e.prompt_length] + e.answer_tokens for e in (self, other)))
        if self.prompt_length != other.prompt_length:
            raise PromptError("a - b needs the same answer, but these start at different tokens")
        steps = self.steps and other.steps and [a - b for a, b in zip(self.steps, other.steps, strict=True)]
        return replace(Evidence.__sub__(self, replace(other, steps=None)), steps=steps)

    def to_dict(self) -> dict[str, Any]:
        # The maps of a step are a corner of the answer's own, so they are written once.
        steps = self.steps and [replace(step, attention_maps=None) for step in self.steps]
        matrix = self.matrix
        extra = {"answer": self.answer, "matrix": None if matrix is None else matrix.tolist()}
        return Evidence.to_dict(replace(self, steps=steps)) | extra


KINDS["answer_ids"] = AnswerExplanation


def contrasted(ours: AnswerExplanation, other: AnswerExplanation) -> AnswerExplanation:
    """One answer's evidence less another's, over the prompt that they share."""
    length, parts = ours.prompt_length, vars(other.account)
    relevance = ours.relevance[:length] - other.relevance[:length]
    account = {name: value - parts[name] for name, value in vars(ours.account).items()}
    tokens = float(relevance.sum(dtype=np.float64))
    maps = ours.attention_maps
    return replace(
        ours,
        contrast=other.answer,
        score=ours.score - other.score,
        score_kind="contrast",
        relevance=relevance,
        account=Account(**account | {"tokens": tokens, "answers": account["tokens"] - tokens}),
        layer_relevance=ours.layer_relevance[:, :length] - other.layer_relevance[:, :length],
        head_relevance=ours.head_relevance - other.head_relevance,
        attention_maps=maps and [None if weights is None else weights[:, :length, :length] for weights in maps],
        **{
            name: getattr(ours, name)[:length] for name in ("tokens", "token_ids", "offsets", "is_template", "segments")
        },
    )


def stacked(arrays: Sequence[Floats], length: int) -> Floats:
    """Stack arrays whose last axes stop short of `length`, with zeros for what is missing."""
    return np.stack([np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, length - a.shape[-1])]) for a in arrays])
