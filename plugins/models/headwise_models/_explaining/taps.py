"""Reads relevance off the stages of a run, by the role that each declares."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Op, Role, Signals, SoftmaxOp, Tape, Value, Walk
from headwise.passes import Observer, Pass, Stage
from headwise_models._explaining.editor import Taken
from headwise_models._explaining.explanation import check_map_size
from headwise_models._explaining.scores import Floats, finite_on_host

_READ = (Role.POSITIONS, Role.HEADS, Role.BLOCK_OUTPUT)
_MOST_MAP_WEIGHTS = 1 << 30


class Reading(NamedTuple):
    """The relevance on a stage: (N, H) on heads, and elsewhere (N, tokens), or (N, rows, cols) on a grid."""

    stage: Stage
    values: Array


@dataclass(frozen=True)
class Trace:
    """The relevance that one reverse pass met on its way, on the host, in the order of the forward pass."""

    inputs: list[Floats]  # (N, L) on each input of the network
    readings: list[Reading]  # a block that saw fewer tokens saw the final ones
    softmax: list[Floats]  # (N,) that each softmax, in attention or in a router, took in and did not pass on
    edits: Sequence[Taken] = ()

    def of(self, role: Role) -> list[Reading]:
        return [reading for reading in self.readings if reading.stage.role is role]

    def __add__(self, other: "Trace") -> "Trace":
        """Relevance is linear in the score, so this is the trace of two scores' sum."""
        return Trace(
            [a + b for a, b in zip(self.inputs, other.inputs, strict=True)],
            [Reading(a.stage, a.values + b.values) for a, b in zip(self.readings, other.readings, strict=True)],
            [a + b for a, b in zip(self.softmax, other.softmax, strict=True)],
            [*self.edits, *other.edits],
        )


class Taps(Observer):
    """`step` is called for each block on the way back."""

    def __init__(self, rows: int, step: Callable[[], None]) -> None:
        self._rows, self._step = rows, step
        self._readings, self._softmax = list[Reading](), list[Array]()
        # An output lives as long as its op does, so a block that is recomputed leaves nothing here.
        self._outputs = WeakKeyDictionary[Op, Array]()

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role in _READ or isinstance(op, AttentionOp | SoftmaxOp):
            self._outputs.setdefault(op, output.data)
        return output

    def arriving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> None:
        if op not in self._outputs or signals[0] is None:
            return
        xp, values = walk.backend.xp, by_token(walk.backend, walk.kind, signals[0], self._outputs[op])
        if stage.role is Role.HEADS or isinstance(op, AttentionOp):
            heads = stage.axes.index("heads") if "heads" in stage.axes else 1
            values = xp.sum(values, axis=tuple(axis for axis in range(1, values.ndim) if axis != heads))
        if stage.role in _READ:
            self._readings.append(Reading(stage, values))
        if isinstance(op, AttentionOp | SoftmaxOp):
            self._softmax.append(xp.sum(values, axis=1) if isinstance(op, AttentionOp) else self._by_row(walk, values))
        if stage.role is Role.BLOCK_OUTPUT:
            self._step()

    def leaving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> Signals:
        if isinstance(op, AttentionOp):
            xp, operands = walk.backend.xp, zip(signals[:3], (op.call.q, op.call.k, op.call.v), strict=True)
            self._softmax[-1] = self._softmax[-1] - sum(
                xp.sum(by_token(walk.backend, walk.kind, signal, operand), axis=(1, 2))
                for signal, operand in operands
                if signal is not None
            )
        elif isinstance(op, SoftmaxOp) and signals[0] is not None:
            passed_on = self._by_row(walk, by_token(walk.backend, walk.kind, signals[0], op.x))
            self._softmax[-1] = self._softmax[-1] - passed_on
        return signals

    def collect(self, backend: Backend, inputs: Sequence[Array]) -> Trace:
        """What the last reverse pass left here."""

        def on_host(array: Array) -> Floats:
            return finite_on_host(backend, "relevances", array)

        readings, softmax, self._readings, self._softmax = self._readings[::-1], self._softmax[::-1], [], []
        return Trace(
            [*map(on_host, inputs)], [Reading(stage, on_host(a)) for stage, a in readings], [*map(on_host, softmax)]
        )

    def _by_row(self, walk: Walk, values: Array) -> Array:
        """A router sees the tokens of all rows as one list."""
        return walk.backend.xp.sum(walk.backend.xp.reshape(values, (self._rows, -1)), axis=1)


class AttentionMaps(Observer):
    """Keeps the attention weights. `lengths` are those of the network's inputs, whose tokens it lays end to end."""

    def __init__(self, layer_count: int, lengths: Sequence[int]) -> None:
        self._layer_count, self._starts = layer_count, np.cumsum([0, *lengths]).tolist()
        self._layers, self._keys = defaultdict[int | None, dict[str, Floats | None]](dict), Stage()

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role is Role.KEYS:
            self._keys = stage
        if stage.role is Role.HEADS and stage.name not in (layer := self._layers[stage.layer]):
            layer[stage.name] = self._weights(tape.backend, stage, op) if isinstance(op, AttentionOp) else None
        return output

    def by_layer(self) -> list[Floats | None]:
        """(N, H, L, L), with the heads of a block's attention layers in turn; None if one of them has no softmax."""
        joined: list[Floats | None] = []
        for layer in self._layers.values():
            found = [weights for weights in layer.values() if weights is not None]
            joined.append(None if len(found) < len(layer) else np.concatenate(found, 1) if found[1:] else found[0])
        return joined

    def _weights(self, backend: Backend, stage: Stage, op: AttentionOp) -> Floats:
        (batch, heads, *_), starts = op.call.q.shape, self._starts
        check_map_size(self._layer_count * batch * heads * starts[-1] ** 2, _MOST_MAP_WEIGHTS, "in memory")
        weights: Floats = backend.to_numpy(backend.widen(op.weights()))
        around = [(starts[source], starts[-1] - starts[source + 1]) for source in (stage.source, self._keys.source)]
        return np.pad(weights, [(0, 0), (0, 0), *around]) if np.any(around) else weights


def by_token(backend: Backend, kind: Pass, signal: Array, value: Array) -> Array:
    """The relevance on `value`, summed over its last axis."""
    return backend.xp.sum(signal if kind is Pass.RELEVANCE else signal * backend.widen(value), axis=-1)
