"""The head that reads a number inside the model: a neuron, a probe's direction or a feature."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np

from headwise import ConfigError, ShapeError, to_numpy
from headwise_models._arrays import Floats
from headwise_models._errors import PromptError
from headwise_models._heads.base import Head, Score, ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._stages.catalog import LOGITS, WEIGHT_AXES, Catalog, check_index, named_once


@dataclass(frozen=True, eq=False)
class Activation:
    """A target inside the model: one unit of a stage, or its dot product with `direction`, at one token.

    Args:
        stage: a name from `model.stages()`, or a circuit's name for a head or a neuron.
        head: where the stage has heads, the one that `unit` or `direction` is within. Without it they span all heads.
        token: an index among the prompt's own tokens, or "max" for the one at which it is highest.
    """

    stage: str
    _: KW_ONLY
    unit: int | None = None
    direction: Any = field(default=None, repr=False)
    head: int | None = None
    token: int | Literal["max"] = -1

    def __post_init__(self) -> None:
        if not isinstance(self.stage, str):
            raise ConfigError(
                f"Activation takes the name of a stage, such as 'layers.0.output'; got {self.stage!r:.80}"
            )
        for name in ("unit", "head", "token"):
            index = getattr(self, name)
            if not (isinstance(index, str) and index == "max") if name == "token" else index is not None:
                if isinstance(index, bool) or not isinstance(index, Integral):
                    raise ConfigError(f"Activation: {name} must be one index, got {index!r:.80}")
                object.__setattr__(self, name, int(index))
        if self.direction is not None:
            direction = np.asarray(self.direction) if isinstance(self.direction, str) else to_numpy(self.direction)
            if direction.dtype.kind not in "iuf" or not np.isfinite(direction).all():
                raise ConfigError(f"Activation: direction must be finite numbers, got {self.direction!r:.80}")
            object.__setattr__(self, "direction", direction.astype(np.float64))


class ActivationHead(Head):
    """For one `Activation`. The engine stops at its stage, and gives that as (tokens, heads x width)."""

    noun, arguments = "activation", ()

    def __init__(self, target: Activation, catalog: Catalog) -> None:
        who, (entry, head, unit) = f"Activation({target.stage!r})", catalog.resolve(target.stage)
        if entry.stage.axes == WEIGHT_AXES or entry.stage.name == LOGITS or entry.shape[0] != 1:
            raise ConfigError(f"{who}: attention weights, logits and the inside of windows cannot be an Activation")
        named_once(who, "head", head, target.head)
        named_once(who, "unit", unit, target.unit)
        named_once(who, "unit", unit, target.direction)
        head, unit = (given if named is None else named for named, given in ((head, target.head), (unit, target.unit)))
        if (unit is None) == (target.direction is None):
            raise ConfigError(f"{who}: give either unit or direction")
        if head is not None:
            entry, head = catalog.head_of(who, entry, head)
        self.stage, self._entry, self._token = entry.stage.name, entry, target.token
        self._weights = np.zeros(int(np.prod(entry.shape[1 + ("tokens" in entry.stage.axes) :])))
        part = self._weights if head is None else self._weights.reshape(entry.heads or 1, -1)[head]
        if unit is not None:
            part[check_index(who, "unit", unit, len(part))] = 1
        elif np.squeeze(target.direction).shape in (np.squeeze(part).shape, entry.shape[2:] if head is None else None):
            part[:] = target.direction.ravel()
        else:
            raise ShapeError(f"{who}: direction has the shape {target.direction.shape}, and the width is {len(part)}")
        within = self.stage if head is None else f"head {head} of {self.stage}"
        self._name = f"{'a direction' if unit is None else f'unit {unit}'} of {within}"

    def request(self, *inputs: ModelInput, **_: Any) -> ScoreRequest:
        stage, (model_input,) = self._entry.stage, inputs
        ids = model_input.decoder_input_ids if stage.source else model_input.input_ids
        count = (len(ids) or self._entry.shape[1]) if "tokens" in stage.axes else 1
        if self._token == "max":
            return ScoreRequest(self, inputs, range(-count, 0))
        if not -count <= self._token < count:
            raise PromptError(f"Activation({stage.name!r}): there is no token {self._token}; the prompt has {count}")
        position = self._token % count - count
        return ScoreRequest(self, inputs, range(position, position + 1))

    def score(self, request: ScoreRequest, outputs: Sequence[Floats], kind: str | None) -> Score:
        stage, model_input = self._entry.stage, request.inputs[0]
        end = len(model_input) if stage.source else len(model_input.input_ids)
        end = end if len(model_input) else self._entry.shape[1]  # an image has only the stage's own tokens
        values, weights = outputs[0] @ self._weights, np.zeros(outputs[0].shape)
        weights[best := int(values.argmax())] = self._weights
        at = [end + request.positions[best]] if end and "tokens" in stage.axes else []
        return Score(request=request, kind="activation", value=float(values[best]), weights=[weights], at=at)

    def name(self, index: int, model_input: ModelInput) -> str:
        return self._name
