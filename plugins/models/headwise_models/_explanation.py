"""The result of explaining a prediction, and what it shares with that of a whole answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._checks import whole_number
from headwise._files import PathLike, replacing
from headwise_models._attribution import Floats, Trace, check_map_size
from headwise_models._scores import Score
from headwise_models._tokenizer import Tokens
from headwise_models._words import joined, word_starts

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
        from headwise_models._report.page import page

        with replacing(path) as draft:
            draft.write_bytes(page(self).encode())

    def save_png(self, path: PathLike, *, words: bool = False) -> None:
        """Draw the coloured text, the heads and the layers, atomically. `words` colours words in place of tokens."""
        from headwise_models._report.figure import figure

        with replacing(path) as draft:
            figure(self, words).savefig(draft, format="png", dpi="figure")

    def _repr_html_(self) -> str:
        from headwise_models._report.page import fragment

        return fragment(self)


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


def located(
    trace: Trace, maps: Sequence[Floats | None] | None, row: int, columns: NDArray[np.integer[Any]], score: float
) -> dict[str, Any]:
    """The fields of `Evidence` that come from one row of a trace. `columns` are the places of its real tokens."""
    length = trace.inputs.shape[1]
    relevance, heads = trace.inputs[row, columns], [layer[row] for layer in trace.heads]
    counts = [len(layer) for layer in heads]
    tokens = float(relevance.sum(dtype=np.float64))
    positions = float(trace.positioned[-1][row].sum(dtype=np.float64)) - tokens if trace.positioned else 0.0
    softmax = sum(float(layer[row]) for layer in trace.softmax)
    rest = score - tokens - positions - softmax

    def cut(weights: Floats | None) -> Floats | None:
        if weights is None:
            return None
        if columns[-1] == len(columns) - 1:  # a view, so that the steps of an answer share one map
            return np.asarray(weights[row, :, : len(columns), : len(columns)])
        return np.asarray(weights[row][:, columns[:, None], columns])

    return {
        "relevance": relevance,
        "score": score,
        "account": Account(tokens=tokens, positions=positions, softmax=float(softmax), biases=rest),
        "layer_relevance": np.stack([np.pad(b[row], (length - b.shape[1], 0))[columns] for b in trace.layers]),
        "head_relevance": np.stack([np.pad(layer, (0, max(counts) - len(layer))) for layer in heads]),
        "head_counts": counts,
        "attention_maps": None if maps is None else [cut(weights) for weights in maps],
    }


def explanation_of(
    model: str,
    tokens: Tokens,
    score: Score,
    *,
    trace: Trace,
    maps: Sequence[Floats | None] | None,
    row: int,
    columns: NDArray[np.integer[Any]],
    name: Callable[[int], str],
    target_kind: str,
    attention: str,
) -> Explanation:
    """One row of a trace. `name` gives the text of a target from its id."""
    return Explanation(
        model=model,
        tokens=tokens.texts,
        token_ids=tokens.ids,
        score_kind=score.kind,
        attention=attention,
        target=name(score.target_id),
        target_id=score.target_id,
        target_kind=target_kind,
        probability=score.probability,
        contrast=None if score.contrast_id is None else name(score.contrast_id),
        contrast_id=score.contrast_id,
        prediction=name(score.prediction_id),
        prediction_id=score.prediction_id,
        **located(trace, maps, row, columns, score.value),
    )
