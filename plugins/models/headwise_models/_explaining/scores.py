"""The number that gets explained: a target's logit, alone, less the mean logit, or less a rival's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise import Linear
from headwise.backend import Array, Backend
from headwise_models._errors import NumericError, PromptError

Floats: TypeAlias = NDArray[np.floating[Any]]
SCORES = ("centered", "logit")
_RIVALS = 5


def finite_on_host(backend: Backend, name: str, array: Array) -> Floats:
    host = backend.to_numpy(backend.widen(array))
    if not np.isfinite(host).all():
        raise NumericError(f"the {name} hold NaN or infinity: the weights are damaged, or the dtype is too narrow")
    return host


class Ask(NamedTuple):
    """A score that is wanted at one place of a network's output. The target is by default the prediction."""

    row: int
    position: int = -1
    target_id: int | None = None
    contrast_id: int | None = None


@dataclass(frozen=True)
class Score:
    """`value` is `hidden . direction`, plus whatever the head's bias adds."""

    ask: Ask
    kind: str
    value: float
    direction: Floats
    target_id: int
    probability: float
    prediction_id: int
    rivals: Sequence[tuple[int, float]] = ()  # the likeliest ids but the target's, with their probabilities


class Readout:
    """A model's last linear layer, which stays off the tape: a score needs only a row or two of it.

    `noun` is what its outputs stand for: "token" or "label". If `independent`, each has a sigmoid of its own.
    """

    def __init__(self, head: Linear, noun: str = "token", *, independent: bool = False) -> None:
        self._head, self.noun, self._independent = head, noun, independent or head.out_features == 1

    def logits(self, hidden: Array) -> Array:
        head = self._head
        return head.backend.linear(hidden, head.weight.data, None if head.bias is None else head.bias.data)

    def probabilities(self, logits: Floats) -> Floats:
        odds = np.exp(logits - logits.max())
        return np.asarray(np.exp(-np.logaddexp(0.0, -logits)) if self._independent else odds / odds.sum())

    def scores(self, output: Array, asks: Sequence[Ask], kind: str) -> list[Score]:
        """From a network's output (N, positions, width). A contrast overrides `kind`."""
        backend = self._head.backend
        hidden = backend.xp.stack([output[ask.row, ask.position, :] for ask in asks])
        logits = finite_on_host(backend, "logits", self.logits(hidden))
        kind = "logit" if logits.shape[1] == 1 else kind  # one logit less its own mean is always zero
        return [self._score(ask, row.astype(np.float64), kind) for ask, row in zip(asks, logits, strict=True)]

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
        return backend.to_numpy(backend.widen(self._head.weight.data[index, :]))

    @cached_property
    def _mean_row(self) -> Floats:
        backend, weight, count = self._head.backend, self._head.weight.data, self._head.out_features
        chunks = (weight[start : min(start + 1024, count), :] for start in range(0, count, 1024))
        return backend.to_numpy(sum(backend.xp.sum(backend.widen(chunk), axis=0) for chunk in chunks) / count)
