"""The record of a forward pass, and the one reverse walk over it.

A module states its wiring once, as a forward pass that applies `Op`s on a `Tape`. Each op has a hand-written rule
for each reverse `Pass`. The tape is all the state that there is, so a module may be run twice, shared, or run again
on the way back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from headwise._errors import StateError, UnsupportedRuleError
from headwise._lrp import DEFAULT_CONFIG, LRPConfig
from headwise._parameter import Parameter
from headwise.backend import Array, Backend

Signals = tuple[Array | None, ...]


class Pass(Enum):
    """What travels back. Each value is the name of the `Op` method that moves it."""

    GRADIENT = "gradient"
    RELEVANCE = "relevance"
    MODIFIED_GRADIENT = "modified_gradient"  # relevance in gradient form: multiply it by the value that it is on


class Keep(Enum):
    """The reverse passes that a tape must be able to serve."""

    NOTHING = 0
    MODIFIED_GRADIENT = 1  # no weight gradients and no denominators, so most inputs and outputs can be let go
    EVERYTHING = 2


class Value:
    """An array on a tape. Signals reach it through its slot; a constant has none."""

    __slots__ = ("data", "slot")

    def __init__(self, data: Array, slot: int | None = None) -> None:
        self.data, self.slot = data, slot

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)


@dataclass
class Walk:
    """What a rule may know of the reverse pass that calls it. `wants` says which inputs need a signal."""

    backend: Backend
    kind: Pass
    config: LRPConfig
    wants: Sequence[bool] = ()

    @property
    def holds_gates(self) -> bool:
        """Whether attention weights and gates count as constants."""
        return self.kind is not Pass.GRADIENT and self.config.attention == "cplrp"

    def over(self, relevance: Array, z: Array) -> Array:
        """`relevance / stab(z)`, the signal of the epsilon rule."""
        return relevance / self.backend.stabilize(z, self.config.epsilon)


class Op:
    """One call of a primitive. `forward` keeps on the instance what its rules will read, and the rules change nothing.

    `forward(tape, *arrays)` returns an array or a tuple of them. A rule takes `(walk, *signals)`, one for each output
    (None where nothing arrived on one of several), and returns one signal or None for each input. Gradients have the
    module's dtype, and both forms of relevance are float32 or better.
    """

    forward: Callable[..., Any]
    gradient: Callable[..., Signals]

    def modified_gradient(self, walk: Walk, *signals: Array) -> Signals:
        """For a linear op, the epsilon rule in gradient form is the gradient itself."""
        return self.gradient(walk, *signals)

    def relevance(self, walk: Walk, *signals: Array) -> Signals:
        raise UnsupportedRuleError(f"the operation {type(self).__name__} has no relevance rule")


class Observer:
    """Sees every named stage. What `forward` and `leaving` return takes the place of what they were given."""

    def forward(self, tape: Tape, stage: str, op: Op, outputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return outputs

    def arriving(self, walk: Walk, stage: str, op: Op, signals: Signals) -> None:
        """The signals on a stage's outputs, before its rule runs."""

    def leaving(self, walk: Walk, stage: str, op: Op, signals: Signals) -> Signals:
        """The signals that a stage's rule gave its inputs."""
        return signals


class Wired(Protocol):
    def _wiring(self) -> Callable[..., Value]: ...


class _Entry(NamedTuple):
    stage: str | None
    op: Op
    inputs: tuple[int | None, ...]
    outputs: range


class Reversed(NamedTuple):
    """The signal on each source (zeros where none came), and the gradient of each trainable parameter reached."""

    signals: list[Array]
    gradients: dict[Parameter, Array]


class Tape:
    """Attributes:
    scope: the dotted name of the module that is running.
    cached: whether a cache took part, which rules out reverse passes.
    """

    def __init__(
        self, backend: Backend, keep: Keep = Keep.EVERYTHING, observer: Observer | None = None, scope: str = ""
    ) -> None:
        self.backend, self.observer, self.scope = backend, observer, scope
        self.recording, self.keeps_everything = keep is not Keep.NOTHING, keep is Keep.EVERYTHING
        self.cached = False
        self._entries: list[_Entry] = []
        self._slots = 0
        self._parameters: dict[Parameter, Value] = {}
        self._deferred: list[Callable[[], None]] = []

    def input(self, array: Array) -> Value:
        self._slots += 1
        return Value(array, self._slots - 1)

    def parameter(self, parameter: Parameter | None) -> Value | None:
        if parameter is None:
            return None
        if not self.keeps_everything:
            return Value(parameter.data)
        if parameter not in self._parameters:
            self._parameters[parameter] = self.input(parameter.data)
        return self._parameters[parameter]

    def run(self, name: str, module: Wired, *values: Any, **options: Any) -> Value:
        """Run a sub-module. Its stages are named under `name`."""
        if self.observer is None:  # nobody reads the names
            return module._wiring()(self, *values, **options)
        outer, self.scope = self.scope, self._stage(name)
        try:
            return module._wiring()(self, *values, **options)
        finally:
            self.scope = outer

    def apply(self, name: str | None, op: Op, *values: Value | None) -> Value:
        """Apply an op with one output. `name` is its stage: "" for the module's own, None for mere rearranging."""
        if not self.recording and self.observer is None:
            return Value(self._forward(op, values))
        return self.apply_many(name, op, *values)[0]

    def apply_many(self, name: str | None, op: Op, *values: Value | None) -> list[Value]:
        result = self._forward(op, values)
        outputs = result if isinstance(result, tuple) else (result,)
        stage = None if name is None else self._stage(name) or type(op).__name__.removesuffix("Op").lower()
        if self.observer is not None and stage is not None:
            outputs = self.observer.forward(self, stage, op, outputs)
        if not self.recording:
            return [Value(output) for output in outputs]
        inputs = tuple(None if value is None else value.slot for value in values)
        self._entries.append(_Entry(stage, op, inputs, range(self._slots, self._slots + len(outputs))))
        return [self.input(output) for output in outputs]

    def defer(self, change: Callable[[], None]) -> None:
        """Hold back a change of state until `commit`, so that a call which fails half way changes nothing."""
        self._deferred.append(change)

    def commit(self) -> None:
        for change in self._deferred:
            change()
        self._deferred.clear()

    def check_reversible(self) -> None:
        if self.cached:
            raise StateError("the last forward pass used a cache, so it has no reverse pass; run it without the cache")

    def reverse(
        self,
        kind: Pass,
        seeds: Sequence[tuple[Value, Array]],
        sources: Sequence[Value],
        config: LRPConfig = DEFAULT_CONFIG,
    ) -> Reversed:
        """Carry each seed's signal from its value back to `sources`. It changes neither the tape nor a parameter."""
        self.check_reversible()
        trainable = {p: v.slot for p, v in self._parameters.items() if kind is Pass.GRADIENT and p.requires_grad}
        wanted = self._downstream_of({*(source.slot for source in sources), *trainable.values()})
        walk = Walk(self.backend, kind, config)
        arrived: dict[int | None, Array] = {}

        def add(slot: int | None, signal: Array | None) -> None:
            if signal is not None and slot in wanted:  # at a fork, the branches add up
                arrived[slot] = arrived[slot] + signal if slot in arrived else signal

        for value, signal in seeds:
            add(value.slot, signal)
        for entry in reversed(self._entries):
            signals = tuple(arrived.pop(slot, None) for slot in entry.outputs)
            if any(signal is not None for signal in signals):
                walk.wants = [slot in wanted for slot in entry.inputs]
                with self.backend.guard():
                    for slot, signal in zip(entry.inputs, self._step(walk, entry, signals), strict=True):
                        add(slot, signal)

        def nothing(source: Value) -> Array:
            return self.backend.xp.zeros_like(source.data if kind is Pass.GRADIENT else self.backend.widen(source.data))

        return Reversed(
            [arrived[source.slot] if source.slot in arrived else nothing(source) for source in sources],
            {parameter: arrived[slot] for parameter, slot in trainable.items() if slot in arrived},
        )

    def _forward(self, op: Op, values: Sequence[Value | None]) -> Any:
        with self.backend.guard():
            return op.forward(self, *[None if value is None else value.data for value in values])

    def _step(self, walk: Walk, entry: _Entry, signals: Signals) -> Signals:
        rule: Callable[..., Signals] = getattr(entry.op, walk.kind.value)
        if self.observer is None or entry.stage is None:
            return rule(walk, *signals)
        self.observer.arriving(walk, entry.stage, entry.op, signals)
        return self.observer.leaving(walk, entry.stage, entry.op, rule(walk, *signals))

    def _downstream_of(self, slots: set[int | None]) -> set[int | None]:
        slots.discard(None)
        for entry in self._entries:
            if not slots.isdisjoint(entry.inputs):
                slots.update(entry.outputs)
        return slots

    def _stage(self, name: str) -> str:
        return f"{self.scope}.{name}" if self.scope and name else self.scope or name
