"""What every head has: it turns a user's target into a request, and the model's outputs into a score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headwise_models._arrays import Floats
from headwise_models._inputs import ModelInput

SCORES = ("centered", "logit")
RIVALS = 5


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """A number that is wanted from the outputs of one input, or of two that are compared.

    Attributes:
        positions: where the outputs are read. They count from the end, so that pads do not move them.
        targets, contrasts: the ids that each can mean, of which the likeliest is taken. No target is the prediction.
        answer_elsewhere: the prediction and its probability, where it lies in another window of a long input.
    """

    head: "Head"
    inputs: tuple[ModelInput, ...]
    positions: range = range(-1, 0)
    targets: tuple[int, ...] = ()
    contrasts: tuple[int, ...] = ()
    answer_elsewhere: tuple[str, float] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Score:
    """The number that is explained. It is linear in the outputs, or is treated so.

    Attributes:
        weights: for each input, what its outputs (positions, width) count for. If `kind` is "centered", the mean output
            is subtracted too.
        rivals: the likeliest ids but the target's, with their probabilities.
        at: the tokens that the score belongs to, if it is not one for the whole input.
    """

    request: ScoreRequest
    kind: str
    value: float
    weights: Sequence[Floats]
    target_id: int = 0
    contrast_id: int | None = None
    prediction_id: int = 0
    log_probability: float | None = None
    rivals: Sequence[tuple[int, float]] = ()
    at: Sequence[int] = ()


class Head(ABC):
    """Attributes:
    noun: what a target is, such as "token" or "label".
    arguments, required: the keywords that `request` takes, and those that it cannot do without.
    compares: whether it scores two inputs, of which the second is the `pair`.
    stage: the stage that it reads, if not the model's outputs.
    """

    noun: str
    arguments: tuple[str, ...] = ("target", "contrast")
    required: tuple[str, ...] = ()
    compares = False
    stage: str | None = None

    @abstractmethod
    def request(self, *inputs: ModelInput, **arguments: Any) -> ScoreRequest:
        """Check a target before any work."""

    @abstractmethod
    def score(self, request: ScoreRequest, outputs: Sequence[Floats], kind: str | None) -> Score:
        """`outputs` has (positions, width) in float64 for each input. `kind` is one of `SCORES`, or None."""

    @abstractmethod
    def name(self, index: int, model_input: ModelInput) -> str:
        """The text of a target, from its id."""

    def windows(self, request: ScoreRequest) -> list[ScoreRequest]:
        """The parts in which an input that is too long is read. The one with the highest score is explained."""
        return [request]
