"""The result of explaining a continuation of several tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from headwise_models._arrays import Floats
from headwise_models._results.explanation import BaseExplanation, Explanation


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AnswerExplanation(BaseExplanation):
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
    answer_ids: list[int]
    probabilities: Floats
    steps: list[Explanation] | None
    contrast: str | None = None

    _own_key: ClassVar[str] = "answer_ids"

    @property
    def answer(self) -> str:
        return "".join(self.answer_tokens)

    @property
    def subject(self) -> str:
        return f"the answer {self.answer!r}" + ("" if self.contrast is None else f" against {self.contrast!r}")

    @property
    def matrix(self) -> Floats | None:
        """(A, L): row i is the relevance of each token for the answer's token i, and zero from that token on."""
        return None if self.steps is None else stacked([step.relevance for step in self.steps], len(self.tokens))

    def __sub__(self, other: Self) -> Self:
        if type(other) is not type(self):
            return NotImplemented
        whole = BaseExplanation.__sub__(self, replace(other, steps=None))
        return replace(
            whole, steps=self.steps and other.steps and [a - b for a, b in zip(self.steps, other.steps, strict=True)]
        )

    def _to_stored(self) -> dict[str, Any]:
        # A step's maps and activations are the answer's own, so they are written once.
        steps = self.steps and [replace(step, attention_maps=None, activations={}) for step in self.steps]
        return super()._to_stored() | {"steps": steps, "answer": self.answer, "matrix": self.matrix}


def contrasted(ours: AnswerExplanation, other: AnswerExplanation) -> AnswerExplanation:
    """One answer's evidence less another's, over the prompt that they share."""
    length, account, maps = ours.prompt_length, ours.account - other.account, ours.attention_maps
    relevance = ours.relevance[:length] - other.relevance[:length]
    tokens = float(relevance.sum(dtype=np.float64))
    return replace(
        ours,
        contrast=other.answer,
        score=ours.score - other.score,
        score_kind="contrast",
        relevance=relevance,
        account=replace(account, tokens=tokens, answers=account.tokens - tokens),
        layer_relevance=ours.layer_relevance[:, :length] - other.layer_relevance[:, :length],
        head_relevance=ours.head_relevance - other.head_relevance,
        media=[replace(a, relevance=a.relevance - b.relevance) for a, b in zip(ours.media, other.media, strict=True)],
        attention_maps=maps and [None if weights is None else weights[:, :length, :length] for weights in maps],
        **{
            name: getattr(ours, name)[:length] for name in ("tokens", "token_ids", "offsets", "is_template", "segments")
        },
    )


def stacked(arrays: Sequence[Floats], length: int) -> Floats:
    """Stack arrays whose last axes stop short of `length`, with zeros for what is missing."""
    return np.stack([np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, length - a.shape[-1])]) for a in arrays])
