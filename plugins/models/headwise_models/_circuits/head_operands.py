"""One head's query, key or value, made from a copy of the stream that is its own."""

from functools import cached_property
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise.ops import Keep, Pass, Tape, Value, narrow
from headwise_models._arrays import Integers
from headwise_models._circuits.steps import GATE, Attention, Past, Probe

SIDES = "qkv"


class HeadOperands:
    """A layer that has `head_operands` makes one head alone. Any other is run whole, and the head is cut out."""

    def __init__(self, tape: Tape, step: Attention, copy: Value, past: Past, positions: Integers) -> None:
        self._tape, self._step, self._copy, self._past, self._positions = tape, step, copy, past, positions
        self._normed = step.branch.normed(tape, copy)

    def __call__(self, side: int, head: int) -> dict[int, Value]:
        """Each (N, 1, S, D), by its place among the layer's operands. An output gate is read along with the query."""
        layer: Any = self._step.module
        declared = _declares(layer) and layer.head_operands(self._tape, self._normed, side, head, self._positions)
        if declared:
            return dict(declared)
        tape, count = self._tape, self._copy.shape[1]
        own = {place: x for place, x in enumerate(self._all) if place == side or (place, side) == (GATE, 0)}
        return {
            place: narrow(tape, narrow(tape, x, 1, head, head + 1), 2, x.shape[2] - count, x.shape[2])
            for place, x in own.items()
        }

    @cached_property
    def _all(self) -> list[Value]:
        self._step.run(self._tape, self._copy, self._past, probe := Probe(splits=True))
        return probe.operands


def check_reads_through_heads(step: Attention) -> None:
    """Edges are whole only if the stream reaches a layer's output through its heads' operands, and no other way."""
    if (layer := step.module) is None or _declares(layer):
        return
    backend, tape = layer.backend, Tape(layer.backend, Keep.EVERYTHING)
    x = tape.input(backend.from_numpy(np.linspace(-1, 2, 2 * step.weight.shape[0]).reshape(1, 2, -1), layer.dtype))
    output = step.run(tape, x, Past(None), _HeldOperands(splits=True)).output
    if backend.to_numpy(tape.reverse(Pass.GRADIENT, [(output, output.data)], [x]).signals[0]).any():
        raise ConfigError(
            f"layer {step.layer} has no edges: a {type(layer).__name__} reads the stream besides through the queries, "
            "keys and values of its heads. Nodes and neurons work"
        )


class _HeldOperands(Probe):
    def _operand(self, tape: Tape, x: Value) -> Value:
        return super()._operand(tape, Value(x.data))


def _declares(layer: object) -> bool:
    """A subclass with a `wire` of its own may make its heads otherwise than its parent declares."""
    owner = next(kind for kind in type(layer).__mro__ if {"wire", "head_operands"} & vars(kind).keys())
    return "head_operands" in vars(owner)
