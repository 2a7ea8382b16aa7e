"""The number that gets explained: a target's logit, alone, less the mean logit, or less a rival's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise import Linear
from headwise.backend import Array, Backend
from headwise_models._errors import NumericError, PromptError

Floats: TypeAlias = NDArray[np.floating[Any]]
SCORES = ("centered", "logit")
_RIVALS = 5
_CHUNK = 1024  # rows of the head that are widened at a time


def finite_on_host(backend: Backend, name: str, array: Array) -> Floats:
    host = backend.to_numpy(backend.widen(array))
    if not np.isfinite(host).all():
        raise NumericError(f"the {name} hold NaN or infinity: the weights are damaged, or the dtype is too narrow")
    return host


class Ask(NamedTuple):
    """A score that is wanted at one place of a network's output. The target is by default the prediction."""

    row: int
    position: int | slice = -1
    target_id: int | None = None
    contrast_id: int | None = None
    among: range = range(0)  # for a span of the text, the tokens that it may lie in


@dataclass(frozen=True)
class Score:
    """`value` is `hidden . direction`, plus whatever the head's bias adds.

    Under a cap that holds at this hidden state alone, and `slope` is the true gradient.
    """

    ask: Ask
    kind: str
    value: float
    direction: Floats
    target_id: int
    probability: float
    prediction_id: int
    rivals: Sequence[tuple[int, float]] = ()  # the likeliest ids but the target's, with their probabilities
    slope: Floats | None = None


class Readout:
    """A model's last linear layer, which stays off the tape: a score needs only a row or two of it.

    `noun` is what its outputs stand for: "token" or "label". If `independent`, each has a sigmoid of its own.
    A `cap` c turns each logit z into `c * tanh(z / c)`, which passes relevance on by the identity rule.
    """

    def __init__(
        self, head: Linear, noun: str = "token", *, independent: bool = False, cap: float | None = None
    ) -> None:
        self._head, self.noun, self._independent = head, noun, independent or head.out_features == 1
        self._cap = cap

    def logits(self, hidden: Array) -> Array:
        logits, backend, cap = self._uncapped(hidden), self._head.backend, self._cap
        if cap is None:
            return logits
        return backend.cast(cap * backend.xp.tanh(backend.widen(logits) / cap), logits.dtype)

    def value_at(self, score: Score, old: Floats, new: Array) -> Floats:
        """What `score`, read from the hidden state `old`, would be at each of `new`, (N, width)."""
        backend = self._head.backend
        if self._cap is None:  # no logits are needed
            states = finite_on_host(backend, "hidden states", new).astype(np.float64)
            return np.asarray(score.value + (states - old) @ score.direction)
        return np.asarray(finite_on_host(backend, "logits", self.logits(new)) @ self._weights(score))

    def _uncapped(self, hidden: Array) -> Array:
        head = self._head
        return head.backend.linear(
            hidden, head.weight.stored_for(head.backend), None if head.bias is None else head.bias.data
        )

    def probabilities(self, logits: Floats) -> Floats:
        odds = np.exp(logits - logits.max())
        return np.asarray(np.exp(-np.logaddexp(0.0, -logits)) if self._independent else odds / odds.sum())

    def scores(self, output: Array, asks: Sequence[Ask], kind: str) -> list[Score]:
        """From a network's output (N, positions, width). A contrast overrides `kind`."""
        backend = self._head.backend
        hidden = backend.xp.stack([output[ask.row, ask.position, :] for ask in asks])
        logits = finite_on_host(backend, "logits", self._uncapped(hidden))
        kind = "logit" if logits.shape[1] == 1 else kind  # one logit less its own mean is always zero
        read = self._score if self._cap is None else partial(self._capped_score, self._cap)
        return [read(ask, row.astype(np.float64), kind) for ask, row in zip(asks, logits, strict=True)]

    def _capped_score(self, cap: float, ask: Ask, logits: Floats, kind: str) -> Score:
        squashed, backend, weight = np.tanh(logits / cap), self._head.backend, self._head.weight.stored
        score = self._score(ask, cap * squashed, kind)
        ratios = np.divide(cap * squashed, logits, out=np.ones_like(logits), where=logits != 0)
        shares, both = self._weights(score) * np.stack([ratios, 1 - squashed**2]), np.zeros((2, weight.shape[1]))
        for start in range(0, len(logits), _CHUNK):
            if (part := shares[:, start : start + _CHUNK]).any():
                rows = backend.widen(weight[start : start + part.shape[1], :])
                both += backend.to_numpy(backend.from_numpy(part, backend.dtype_name(rows)) @ rows)
        return replace(score, direction=both[0], slope=both[1])

    def _weights(self, score: Score) -> Floats:
        """What each logit counts for in `score`."""
        count = self._head.out_features
        weights = np.full(count, -1 / count if score.kind == "centered" else 0.0)
        weights[score.target_id] += 1
        if score.ask.contrast_id is not None:
            weights[score.ask.contrast_id] = -1
        return weights

    def _score(self, ask: Ask, logits: Floats, kind: str) -> Score:
        prediction_id, contrast_id = int(logits.argmax()), ask.contrast_id
        target_id = prediction_id if ask.target_id is None else ask.target_id
        if target_id == contrast_id:
            raise PromptError(f"contrast must differ from the target, but both are the {self.noun} {target_id}")
        direction, value = self._row(target_id), logits[target_id]
        if contrast_id is not None:
            kind, direction, value = "contrast", direction - self._row(contrast_id), value - logits[contrast_id]
        elif kind == "centered":
            direction, value = direction - self._mean_row, value - logits.mean()
        shares = self.probabilities(logits)
        leaders = np.argpartition(-logits, min(_RIVALS, len(logits) - 1))[: _RIVALS + 1].tolist()
        rivals = [(i, float(shares[i])) for i in sorted(leaders, key=lambda i: (-logits[i], i)) if i != target_id]
        share = float(shares[target_id])
        return Score(ask, kind, float(value), direction, target_id, share, prediction_id, rivals[:_RIVALS])

    def _row(self, index: int) -> Floats:
        backend = self._head.backend
        return backend.to_numpy(backend.widen(self._head.weight.stored[index, :]))

    @cached_property
    def _mean_row(self) -> Floats:
        backend, weight, count = self._head.backend, self._head.weight.stored, self._head.out_features
        chunks = (weight[start : min(start + _CHUNK, count), :] for start in range(0, count, _CHUNK))
        return backend.to_numpy(sum(backend.xp.sum(backend.widen(chunk), axis=0) for chunk in chunks) / count)
