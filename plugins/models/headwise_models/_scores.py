"""The number that gets explained: a target's logit, alone, less the mean logit, or less a rival's."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headwise import Linear
from headwise.backend import Array
from headwise_models._attribution import Floats, finite_on_host
from headwise_models._errors import PromptError

SCORES = ("centered", "logit")


@dataclass(frozen=True)
class Score:
    """`value` is `hidden . direction`, plus whatever the head's bias adds."""

    kind: str
    value: float
    direction: Floats
    target_id: int
    probability: float
    contrast_id: int | None
    prediction_id: int


class Readout:
    """A model's last linear layer, which stays off the tape: a score needs only a row or two of it.

    `noun` is what its outputs stand for: "token" or "label".
    """

    def __init__(self, head: Linear, noun: str = "token") -> None:
        self._head, self._noun = head, noun

    def logits(self, hidden: Array) -> Array:
        head = self._head
        return head.backend.linear(hidden, head.weight.data, None if head.bias is None else head.bias.data)

    def host_logits(self, hidden: Array) -> Floats:
        return finite_on_host(self._head.backend, "logits", self.logits(hidden))

    def score(self, logits: Floats, target_id: int | None, contrast_id: int | None, kind: str) -> Score:
        """From one row of logits. The target is by default the prediction, and a contrast overrides `kind`."""
        logits = logits.astype(np.float64)
        prediction_id = int(logits.argmax())
        target_id = prediction_id if target_id is None else target_id
        if target_id == contrast_id:
            raise PromptError(f"contrast must differ from the target, but both are the {self._noun} {target_id}")
        direction, value = self._row(target_id), logits[target_id]
        if contrast_id is not None:
            kind, direction, value = "contrast", direction - self._row(contrast_id), value - logits[contrast_id]
        elif kind == "centered":
            direction, value = direction - self._mean_row, value - logits.mean()
        odds = np.exp(logits - logits.max())
        probability = float(odds[target_id] / odds.sum())
        return Score(kind, float(value), direction, target_id, probability, contrast_id, prediction_id)

    def _row(self, index: int) -> Floats:
        backend = self._head.backend
        return backend.to_numpy(backend.widen(self._head.weight.data[index, :]))

    @cached_property
    def _mean_row(self) -> Floats:
        backend, weight, count = self._head.backend, self._head.weight.data, self._head.out_features
        chunks = (weight[start : min(start + 1024, count), :] for start in range(0, count, 1024))
        return backend.to_numpy(sum(backend.xp.sum(backend.widen(chunk), axis=0) for chunk in chunks) / count)
