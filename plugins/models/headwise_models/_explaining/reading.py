"""Reads the stages of a run onto the host."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Op, Role, Tape, Value
from headwise.passes import Keep, Observer, Stage
from headwise_models._explaining.catalog import as_read, weights_name
from headwise_models._explaining.scores import Floats


@dataclass(frozen=True, kw_only=True, eq=False)
class RunResult:
    """What `run` returns. `result[name]` is a stage that was read, with its tokens on axis 1.

    Attributes:
        logits: (N, vocabulary) at the last token, (N, labels), or (N, L, labels) if each token has its own.
        stages: those that were read, by name, in the order of the run.
        token_ids, padding_mask: (N, L), padded on the left. The mask is true for real tokens. None for pictures.
        tokens: the text of each prompt's own tokens.
    """

    logits: Floats = field(repr=False)
    stages: Mapping[str, Floats] = field(repr=False)
    token_ids: NDArray[np.int64] | None = None
    padding_mask: NDArray[np.bool_] | None = field(default=None, repr=False)
    tokens: list[list[str]] | None = field(default=None, repr=False)

    def __getitem__(self, name: str) -> Floats:
        if name not in self.stages:
            raise _NotReadError(f"{name!r} was not read: name it in read=. This run has {list(self.stages)!r:.300}")
        return self.stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stages)


class _NotReadError(ConfigError, KeyError):
    __str__ = Exception.__str__  # a KeyError would put its message in quotes


class LensLayer(NamedTuple):
    """The likeliest tokens or labels if the model ended after `layer`, likeliest first, and all of its logits."""

    layer: int
    tokens: list[str]
    ids: list[int]
    probabilities: list[float]
    logits: Floats


class Reader(Observer):
    def __init__(self, names: Collection[str], rows: int) -> None:
        self._names, self._rows, self.stages = set(names), rows, dict[str, Floats]()

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role is Role.HEADS and isinstance(op, AttentionOp) and weights_name(stage) in self._names:
            self._copy(tape.backend, weights_name(stage), op.weights())
        if stage.name in self._names and stage.name not in self.stages:
            self._copy(tape.backend, stage.name, as_read(tape.backend, stage, output.data, self._rows))
        return output

    def _copy(self, backend: Backend, name: str, array: Array) -> None:
        self.stages[name] = np.array(backend.to_numpy(backend.widen(array)), order="C")


class BlockOutputs(Observer):
    def __init__(self) -> None:
        self.layers: dict[int, tuple[Stage, Array]] = {}

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role is Role.BLOCK_OUTPUT:
            self.layers[stage.layer or 0] = stage, output.data
        return output


class Bypass(Tape):
    """Runs what lies before and after a network's blocks. `result(index, input)` takes each block's place."""

    def __init__(self, backend: Backend, result: Callable[[int, Array], Array], observers: Sequence[Observer] = ()):
        super().__init__(backend, Keep.NOTHING, observers)
        self._result = result

    def block(self, name: str, index: int, module: Any, x: Value, **options: Any) -> Value:
        return Value(self._result(index, x.data))
