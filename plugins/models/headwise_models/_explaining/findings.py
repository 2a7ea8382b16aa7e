"""From what a reverse pass found in a padded batch to the fields of one result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise.ops import Role
from headwise_models._explaining.explanation import Account
from headwise_models._explaining.scores import Floats, Score
from headwise_models._explaining.taps import Trace
from headwise_models._text.tokenizer import Tokens

Columns: TypeAlias = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Findings:
    scores: Sequence[Score]
    trace: Trace
    maps: Sequence[Floats | None] | None
    attention: str

    def __add__(self, other: "Findings") -> "Findings":
        return replace(self, scores=[*self.scores, *other.scores], trace=self.trace + other.trace)

    def evidence(self, row: int, *columns: Columns) -> dict[str, Any]:
        """The fields of `Evidence` for the sum of this row's scores, but for `model` and the tokens.

        `columns` are the places of its real tokens in each input. In the result, one input's tokens follow another's.
        """
        trace, scores = self.trace, [score for score in self.scores if score.ask.row == row]
        parts = [values[row, places] for values, places in zip(trace.inputs, columns, strict=True)]
        totals, starts = [float(p.sum(dtype=np.float64)) for p in parts], np.cumsum([0, *map(len, parts)])
        positioned = trace.of(Role.POSITIONS)
        positions = sum((float(values[row].sum(dtype=np.float64)) for _, values in positioned), 0.0)
        positions -= sum(totals[source] for source in {stage.source for stage, _ in positioned})
        softmax = sum((float(layer[row]) for layer in trace.softmax), 0.0)
        score, tokens = sum(each.value for each in scores), sum(totals)
        edits = sum((float(values[row]) for values, _ in trace.edits), 0.0)
        positions -= sum(float(values[row]) for values, early in trace.edits if early)
        rest = score - tokens - positions - softmax - edits

        blocks, dtype = trace.of(Role.BLOCK_OUTPUT), parts[0].dtype
        layers = np.zeros((1 + max((stage.layer or 0 for stage, _ in blocks), default=-1), starts[-1]), dtype)
        for (_, _, layer, _, source), values in blocks:
            whole = np.pad(values[row], (trace.inputs[source].shape[1] - values.shape[1], 0))
            layers[layer, starts[source] : starts[source + 1]] = whole[columns[source]]
        heads = [[x for s, a in trace.of(Role.HEADS) if s.layer == i for x in a[row]] for i in range(len(layers))]
        counts, shifts = [len(layer) for layer in heads], np.cumsum([0, *(x.shape[1] for x in trace.inputs[:-1])])
        joined = np.concatenate([shift + places for shift, places in zip(shifts, columns, strict=True)])
        return {
            "relevance": np.concatenate(parts),
            "score": score,
            "score_kind": scores[0].kind,
            "attention": self.attention,
            "account": Account(tokens=tokens, positions=positions, softmax=softmax, biases=rest, edits=edits),
            "layer_relevance": layers,
            "head_relevance": np.array([layer + [0] * (max(counts) - len(layer)) for layer in heads], dtype),
            "head_counts": counts,
            "attention_maps": None if self.maps is None else [_cut(weights, row, joined) for weights in self.maps],
        }


def side_by_side(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The evidence for the sum of two rows' scores, with the second row's tokens after the first's."""
    sums = {name: first[name] + second[name] for name in ("score", "head_relevance")}
    joined = {name: np.concatenate([first[name], second[name]], -1) for name in ("relevance", "layer_relevance")}
    account = Account(**{name: share + vars(second["account"])[name] for name, share in vars(first["account"]).items()})
    maps = first["attention_maps"] and list(map(_apart, first["attention_maps"], second["attention_maps"]))
    return first | sums | joined | {"account": account, "attention_maps": maps}


def _apart(first: Floats | None, second: Floats | None) -> Floats | None:
    """One map of two texts, neither of which looks at the other."""
    if first is None or second is None:
        return None
    after, before = (0, second.shape[1]), (first.shape[1], 0)
    return np.asarray(np.pad(first, [(0, 0), after, after]) + np.pad(second, [(0, 0), before, before]))


def verdict(score: Score, name: Callable[[int], str]) -> dict[str, Any]:
    """The fields of a result that say what was explained. `name` gives the text of a token or label from its id."""
    ids = {"target": score.target_id, "contrast": score.ask.contrast_id, "prediction": score.prediction_id}
    names = {key: None if index is None else name(index) for key, index in ids.items()}
    odds = {"probability": score.probability, "rivals": [(name(index), share) for index, share in score.rivals]}
    return {**odds, **names, **{f"{key}_id": index for key, index in ids.items()}}


def wording(tokens: Tokens) -> dict[str, Any]:
    """The fields of a result that say what was read."""
    count = len(tokens.ids)
    return {
        "tokens": tokens.texts,
        "token_ids": tokens.ids,
        "offsets": np.array(tokens.spans(), np.int64),
        "is_template": np.array(tokens.is_template or [False] * count),
        "segments": np.minimum(tokens.segments or tokens.types or [0] * count, 1),
    }


def _cut(weights: Floats | None, row: int, columns: Columns) -> Floats | None:
    if weights is None:
        return None
    if columns[-1] == len(columns) - 1:  # a view, so that the steps of an answer share one map
        return np.asarray(weights[row, :, : len(columns), : len(columns)])
    return np.asarray(weights[row][:, columns[:, None], columns])
