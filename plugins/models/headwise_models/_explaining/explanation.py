"""The result of explaining a prediction, and what it shares with that of a whole answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from headwise.checks import whole_number
from headwise.services import PathLike
from headwise_models._errors import PromptError
from headwise_models._explaining.scores import Floats
from headwise_models._explaining.showing import views
from headwise_models._text.words import joined, word_starts

FORMAT_VERSION = 1
_MOST_PLAIN_WEIGHTS = 1 << 26  # each takes about 50 bytes on its way to JSON


@dataclass(frozen=True, kw_only=True)
class Account:
    """Where a score went. The four parts add up to it.

    Attributes:
        tokens: what reached the tokens.
        positions: what reached learned position embeddings.
        softmax: what attention, and a router's softmax, took in and did not pass on. It is zero under CP-LRP.
        biases: the rest, which biases keep. It includes rounding, and the stabiliser's share under `exact`.
    """

    tokens: float
    positions: float
    softmax: float
    biases: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """How a score is shared out among tokens, layers and heads. Nothing is normalised.

    Attributes:
        model: the hub name or folder of the model.
        tokens: the text of each token. A character that spans tokens goes to the first; the others are empty.
        token_ids: their ids.
        relevance: how much each token adds to `score`, (L,).
        score: the number that is explained.
        score_kind: "centered", "logit" or "contrast".
        attention: the rule, "attnlrp" or "cplrp".
        account: how much of `score` reached the tokens, and what absorbed the rest.
        layer_relevance: the relevance on each block's output at each token, (layers, L).
        head_relevance: the relevance on each head's output, (layers, heads). Zeros fill a layer with fewer heads.
        head_counts: how many heads each layer has.
        attention_maps: if asked for, each layer's weights (heads, L, L), or None for a recurrent layer.
    """

    model: str
    tokens: list[str]
    token_ids: list[int] = field(repr=False)
    relevance: Floats
    score: float
    score_kind: str
    attention: str
    account: Account
    layer_relevance: Floats = field(repr=False)
    head_relevance: Floats = field(repr=False)
    head_counts: list[int] = field(repr=False)
    attention_maps: list[Floats | None] | None = field(repr=False)

    @property
    def words(self) -> list[str]:
        """The tokens, joined into words and punctuation marks."""
        return joined(self.tokens, word_starts(self.tokens))

    @property
    def word_relevance(self) -> Floats:
        """The sum of `relevance` over each of `words`."""
        return np.add.reduceat(self.relevance, word_starts(self.tokens))

    def top_heads(self, count: int = 5) -> list[tuple[int, int, float]]:
        """(layer, head, relevance) of the heads that add most to the score, or take most from it."""
        return ranked_heads(self.head_relevance, self.head_counts)[: whole_number("count", count)]

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain Python values, with the version of this format. `explain --json` prints it."""
        weights = sum(layer.size for layer in self.attention_maps or () if layer is not None)
        check_map_size(weights, _MOST_PLAIN_WEIGHTS, "in JSON")
        names = [*(member.name for member in fields(self)), "words", "word_relevance"]
        return {"format_version": FORMAT_VERSION} | {name: _plain(getattr(self, name)) for name in names}

    def save_html(self, path: PathLike) -> None:
        """Write one interactive page that needs no other file and no network, atomically."""
        views().save_html(self, path)

    def save_png(self, path: PathLike, *, words: bool = False) -> None:
        """Draw the coloured text, the heads and the layers, atomically. `words` colours words in place of tokens."""
        views().save_png(self, path, words)

    def _repr_html_(self) -> str:
        return str(views().html(self))


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation(Evidence):
    """The evidence for one prediction.

    Attributes:
        target, target_id: the token or label that is explained.
        target_kind: "token" or "label".
        probability: the model's probability of the target.
        contrast, contrast_id: the one whose logit is subtracted, if any.
        prediction, prediction_id: the model's most likely one.
    """

    target: str
    target_id: int
    target_kind: str
    probability: float
    contrast: str | None
    contrast_id: int | None
    prediction: str
    prediction_id: int


def check_map_size(weights: int, most: int, where: str) -> None:
    """Maps grow with the square of the length, and would otherwise end in a process killed for its memory."""
    if weights > most:
        raise PromptError(
            f"the attention maps have {weights:,} weights, more than the limit of {most:,} {where}; shorten the "
            "prompt, or leave the maps out"
        )


def ranked_heads(head_relevance: Floats, head_counts: Sequence[int]) -> list[tuple[int, int, float]]:
    rows = zip(head_relevance.tolist(), head_counts, strict=True)
    heads = [(layer, head, row[head]) for layer, (row, size) in enumerate(rows) for head in range(size)]
    return sorted(heads, key=lambda entry: -abs(entry[2]))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    if isinstance(value, Evidence):
        return value.to_dict()
    return dict(vars(value)) if isinstance(value, Account) else value
