"""The record of a forward pass, and the one reverse walk over it.

A module states its wiring once, as a forward pass that applies `Op`s on a `Tape`. Each op has a hand-written rule
for each reverse `Pass`. The tape is all the state that there is, so a module may be run twice, shared, or run again
on the way back.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from enum import Enum
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from headwise._errors import ConfigError, ShapeError, StateError
from headwise._lrp import DEFAULT_CONFIG, LRPConfig
from headwise._op import Op, Pass, Rule, Signals, Walk
from headwise._parameter import Parameter
from headwise._stages import Axes, Role, Stage
from headwise._value import UNKNOWN, Scope, Value, described
from headwise.backend import Array, Backend


class Keep(Enum):
    """The reverse passes that a tape must be able to serve."""

    NOTHING = 0
    MODIFIED_GRADIENT = 1  # no weight gradients and no denominators, so most inputs and outputs can be let go
    RESIDUAL_SUMS = 2  # the same, and the terms of each sum, which the residual rule reads
    EVERYTHING = 3


class Observer:
    """Sees every named stage, in both directions.

    One that sets `sees_projections` to False lets linear layers that share an input run as one op, which has no stage.
    """

    sees_projections = True

    def wants(self, stage: Stage) -> bool:
        """An engine that pays for each stage that it shows may leave out those that no observer wants."""
        return True

    def rule(self, stage: str, role: Role, op: Op) -> Rule | None:
        """What takes the place of the op's own rule. It is asked before the op runs."""
        return None

    def before(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        """Called before the op runs, on the inputs that this returns. `stage` has no axes yet."""
        return inputs

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        """Called for each output. The pass goes on with what it returns, which it may make by applying unnamed ops."""
        return output

    def arriving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> None:
        """The signals on a stage's outputs, before its rule runs."""

    def leaving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> Signals:
        """The signals that a stage's rule gave its inputs. Those returned take their place."""
        return signals


class MarkOp(Op):
    """Changes nothing. It makes a stage of a value that is none yet."""

    _only_moves = True

    def forward(self, tape: Tape, x: Array) -> Array:
        return x

    def gradient(self, walk: Walk, signal: Array) -> Signals:
        return (signal,)

    modified_gradient = relevance = gradient


class _Wired(Protocol):
    def _wiring(self) -> Callable[..., Value]: ...


class _Entry(NamedTuple):
    stage: Stage
    op: Op
    rule: Rule | None
    inputs: Sequence[Any]  # slots, with None for a constant or an absent input
    shapes: Sequence[Any]
    outputs: range


class Reversed(NamedTuple):
    """The signal on each source (zeros where none came), and the gradient of each trainable parameter reached."""

    signals: list[Array]
    gradients: dict[Parameter, Array]


class Tape:
    """Args:
        observers: they see each stage, in this order.
        recompute: the indices of the blocks that keep only their inputs, and run again on the way back. They serve no
            weight gradient.
        step: called after each block.

    Attributes:
        recording: whether any reverse pass may follow.
        keeps_everything: whether the true gradient and the exact rules may, and not only the gradient form.
        keeps_sums: whether the residual rule may.
        cached: whether a cache took part, which rules out reverse passes.
        replaying: whether this is a block's second run, under `recompute`.
    """

    def __init__(
        self,
        backend: Backend,
        keep: Keep = Keep.EVERYTHING,
        observers: Sequence[Observer] = (),
        *,
        recompute: Container[int] = (),
        step: Callable[[], None] = lambda: None,
    ) -> None:
        self.backend, self.observers = backend, observers
        self.recording, self.keeps_everything = keep is not Keep.NOTHING, keep is Keep.EVERYTHING
        self.keeps_sums = keep in (Keep.RESIDUAL_SUMS, Keep.EVERYTHING)
        self.cached = self.replaying = False
        self._keep, self._recompute, self._step = keep, recompute, step
        self._scope = Scope()
        self._entries: list[_Entry] = []
        self._slots = 0
        self._parameters: dict[Parameter, Value] = {}
        self._deferred: list[Callable[[], None]] = []
        self._draws: list[int] = []

    # The forward side, for a module's `wire`

    def parameter(self, parameter: Parameter | None, *, narrow: bool = False) -> Value | None:
        """With `narrow`, the value may hold a `NarrowWeight`, as the weight of a `LinearOp` may."""
        if parameter is None:
            return None
        array = parameter.stored_for(self.backend) if narrow else parameter.data
        if not self.keeps_everything:
            return Value(array)
        if parameter not in self._parameters:
            self._parameters[parameter] = self.input(array)
        return self._parameters[parameter]

    def by_position(self, make: Callable[[Any], Array], positions: Any) -> Value:
        """The constant `make(positions)`. A replayed step makes it again, for its own positions."""
        return Value(make(positions))

    def apply(
        self, name: str | None, op: Op, *values: Value | None, role: Role | None = None, axes: Axes | None = None
    ) -> Value:
        """Apply an op with one output. `name` is its stage: "" for the module's own, None for mere rearranging.

        `axes` are by default those of the first input that has the output's rank.
        """
        if not (self.recording or self.observers):
            return Value(self._forward(op, values))
        return self.apply_many(name, op, *values, role=role, axes=axes)[0]

    def apply_many(
        self, name: str | None, op: Op, *values: Value | None, role: Role | None = None, axes: Axes | None = None
    ) -> list[Value]:
        for value in values:  # plain loops, here and on the way back: on a short prompt, this is much of the time
            if op._recorded or not (value is None or isinstance(value, Value)):
                raise ConfigError(
                    f"apply takes a new {type(op).__name__} for each call, and inputs that are values of the tape: "
                    "tape.parameter(p) for a parameter, and Value(array) for a constant"
                )
        observers, stage, rule = () if name is None else self.observers, UNKNOWN, None
        if observers:
            stage = self._scope.stage(name, op, role, values)
            for observer in observers:
                rule = rule or observer.rule(stage.name, stage.role, op)
            for observer in observers:
                values = tuple(observer.before(self, stage, op, values))
        usual = self.keeps_everything
        self.keeps_everything = usual or (self.recording and rule is not None)  # a rule may ask for the true gradient
        result = self._forward(op, values)
        self.keeps_everything = usual
        first, outputs = self._slots, []
        for array in result if isinstance(result, tuple) else (result,):
            outputs.append(Value(array, self._slots))
            self._slots += 1
        if self.observers:
            stage = described(stage, op, values, outputs, axes)
        if self.recording:
            inputs, shapes = [], []
            for value in values:
                inputs.append(value and value._slot)
                shapes.append(value and value.data.shape)
            self._entries.append(_Entry(stage, op, rule, inputs, shapes, range(first, self._slots)))
            op._recorded = True
        if self.recording and (rule is not None or op._reads_arrays(usual)):
            op.operands = [None if value is None else value.data for value in values]
            op.results = [output.data for output in outputs]
        shown = outputs.copy()  # an observer may end the pass, so the op is ready for the way back by now
        for observer in observers:
            for index, output in enumerate(shown):
                shown[index] = output = observer.forward(self, stage, op, values, output)
                output._stage = stage
        return shown

    def run(self, name: str, module: _Wired, *values: Any, role: Role | None = None, **options: Any) -> Value:
        """Run a sub-module. Its stages are named under `name`, and its result is a stage with `role`."""
        if not self.observers:  # nobody reads the names
            return module._wiring()(self, *values, **options)
        outer = self._scope
        scope = Scope(outer.inner(name), None if outer.is_applied else role, outer.layer, False, outer.is_applied)
        return self._within(scope, module, *values, **options)

    def run_under(self, stage: Stage, module: _Wired, *values: Any, **options: Any) -> Value:
        """For an observer: run a module that is no part of the network. Its stages are named under `stage`."""
        return self._within(Scope(stage.name, None, stage.layer, True, True), module, *values, **options)

    def show(self, stage: Stage, x: Value) -> Value:
        """Show the observers, as `stage`, a value that was computed elsewhere."""
        outer, self._scope = self._scope, Scope(stage.name, stage.role, stage.layer)
        try:
            return self.apply("", MarkOp(), x)
        finally:
            self._scope = outer

    def block(self, name: str, index: int, module: _Wired, x: Value, **options: Any) -> Value:
        """Run a network's layer `index`. Its result is that layer's output."""
        if self._scope.is_applied:
            return self.run(name, module, x, **options)
        layer = index if self._scope.layer is None else self._scope.layer
        scope = Scope(self._scope.inner(name), Role.BLOCK_OUTPUT, layer)
        if self.recording and index in self._recompute:
            given = {"x": x} | {key: value for key, value in options.items() if isinstance(value, Value)}
            rest = {key: value for key, value in options.items() if key not in given}
            x = self.apply(None, _RecomputeOp(scope, module, given, rest), *given.values())
        else:
            with self.backend.guard():  # so that each op's own finds its work done
                x = self._within(scope, module, x, **options)
        self._step()
        return x

    def defer(self, change: Callable[[], None]) -> None:
        """Hold back a change of state until `commit`, so that a call which fails half way changes nothing."""
        self._deferred.append(change)

    def draw(self, seed: Callable[[], int]) -> int:
        """`seed()`, a random number. A block's second run gets the numbers of its first."""
        if self.replaying:
            return self._draws.pop(0)
        self._draws.append(seed())
        return self._draws[-1]

    # For whoever runs a tape

    def input(self, array: Array, axes: Axes = (), source: int = 0) -> Value:
        self._slots += 1
        value = Value(array, self._slots - 1)
        if axes or source:
            value._stage = Stage(axes=axes, source=source)
        return value

    def commit(self) -> None:
        for change in self._deferred:
            change()
        self._deferred.clear()

    def reverse(
        self,
        kind: Pass,
        seeds: Sequence[tuple[Value, Array]],
        sources: Sequence[Value],
        config: LRPConfig = DEFAULT_CONFIG,
    ) -> Reversed:
        """Carry each seed's signal from its value back to `sources`. It changes neither the tape nor a parameter."""
        self._check_reversible()
        trainable = {p: v._slot for p, v in self._parameters.items() if kind is Pass.GRADIENT and p.requires_grad}
        asked = {source._slot for source in sources}  # one may be the output of an op
        wanted = self._downstream_of({*asked, *trainable.values()})
        walk = Walk(self.backend, kind, config)
        arrived: dict[int | None, Array] = {}
        residuals = self._residual_sums() if config.residual_gamma and kind is not Pass.GRADIENT else ()

        def add(slots: Sequence[int | None], signals: Sequence[Array | None]) -> None:
            for slot, signal in zip(slots, signals, strict=True):
                if signal is not None and slot in wanted:  # at a fork, the branches add up
                    arrived[slot] = arrived[slot] + signal if slot in arrived else signal

        with self.backend.guard():
            add([value._slot for value, _ in seeds], [signal for _, signal in seeds])
            for entry in reversed(self._entries):
                if arrived.keys().isdisjoint(entry.outputs):
                    continue
                signals = [arrived.get(slot) if slot in asked else arrived.pop(slot, None) for slot in entry.outputs]
                walk.wants = [slot in wanted for slot in entry.inputs]
                if True in walk.wants:
                    walk.residual_gamma = config.residual_gamma if entry.op in residuals else 0.0
                    add(entry.inputs, self._back(walk, entry, tuple(signals)))

        def nothing(source: Value) -> Array:
            return self.backend.xp.zeros_like(source.data if kind is Pass.GRADIENT else self.backend.widen(source.data))

        return Reversed(
            [arrived[source._slot] if source._slot in arrived else nothing(source) for source in sources],
            {parameter: arrived[slot] for parameter, slot in trainable.items() if slot in arrived},
        )

    def _extends(self, cache: object, new: Sequence[Value], whole: Sequence[Value]) -> None:
        """A cache says that `whole` are its entries followed by `new`, for a tape that records a step."""

    def _check_reversible(self) -> None:
        if self.cached:
            raise StateError("the last forward pass used a cache, so it has no reverse pass; run it without the cache")

    def _within(self, scope: Scope, module: _Wired, /, *values: Any, **options: Any) -> Value:
        outer, self._scope = self._scope, scope
        try:
            result = module._wiring()(self, *values, **options)
            marked = scope.role is None or (scope.role, scope.layer) == (result._stage.role, result._stage.layer)
            return result if marked or not self.observers else self.apply("", MarkOp(), result)
        finally:
            self._scope = outer

    def _forward(self, op: Op, values: Sequence[Value | None]) -> Any:
        with self.backend.guard():
            return op.forward(self, *[value and value.data for value in values])

    def _back(self, walk: Walk, entry: _Entry, signals: Signals) -> Signals:
        stage, op, observers = entry.stage, entry.op, self.observers[::-1] if entry.stage.name else ()
        for observer in observers:
            observer.arriving(walk, stage, op, signals)
        if entry.rule is None or walk.kind is Pass.GRADIENT:
            signals = getattr(op, walk.kind._value_)(walk, *signals)
        else:
            chosen = partial(_under, entry.rule, op)
            signals = op._exact(chosen, walk, signals) if walk.kind is Pass.RELEVANCE else chosen(walk, *signals)
        for index, signal in enumerate(op._checked(signals, len(entry.inputs))):
            if (
                signal is not None
                and walk.wants[index]
                and tuple(signal.shape) != (shape := tuple(entry.shapes[index]))
            ):
                raise ShapeError(f"{type(op).__name__} gave a signal of shape {tuple(signal.shape)} to one of {shape}")
        for observer in observers:
            signals = observer.leaving(walk, stage, op, signals)
        return signals

    def _residual_sums(self) -> set[Op]:
        """The sums of which one term was computed from the other, whatever rearranging lies between."""
        if not self.keeps_sums:
            raise StateError("this tape did not keep the terms of its sums, which residual_gamma needs")
        origins, ancestors, found = dict[int, int](), dict[int, int](), set[Op]()  # ancestors has a bit for each slot
        for entry in self._entries:
            live = [origins.get(slot, slot) for slot in entry.inputs if slot is not None]
            if entry.op._only_moves and len(live) == 1:
                origins |= dict.fromkeys(entry.outputs, live[0])
                continue
            if entry.op._is_sum and len(live) == 2 and ancestors.get(max(live), 0) >> min(live) & 1:
                found.add(entry.op)
            ancestors |= dict.fromkeys(entry.outputs, reduce(or_, (ancestors.get(s, 0) | 1 << s for s in live), 0))
        return found

    def _downstream_of(self, slots: set[int | None]) -> set[int | None]:
        slots.discard(None)
        for entry in self._entries:
            if not slots.isdisjoint(entry.inputs):
                slots.update(entry.outputs)
        return slots


def _under(rule: Rule, op: Op, walk: Walk, *signals: Array) -> Signals:
    return rule.modified_gradient(walk, op, *signals)


class _RecomputeOp(Op):
    """Keeps only the inputs of a block, and runs it again on the way back."""

    def __init__(self, scope: Scope, module: _Wired, given: Mapping[str, Value], options: Mapping[str, Any]) -> None:
        self.scope, self.module, self.given, self.options = scope, module, given, options

    def forward(self, tape: Tape, *arrays: Array) -> Array:
        self.keep, self.observers = tape._keep, tape.observers
        first = Tape(tape.backend, Keep.NOTHING, self.observers)
        self.draws = first._draws
        return self._run(first)[0].data

    def gradient(self, walk: Walk, signal: Array) -> Signals:
        tape = Tape(walk.backend, self.keep, self.observers)
        tape.replaying, tape._draws = True, list(self.draws)
        result, sources = self._run(tape)
        return tuple(tape.reverse(walk.kind, [(result, signal)], sources, walk.config).signals)

    modified_gradient = relevance = gradient

    def _run(self, tape: Tape) -> tuple[Value, list[Value]]:
        values = {key: tape.input(v.data, v._stage.axes, v._stage.source) for key, v in self.given.items()}
        sources = list(values.values())
        return tape._within(self.scope, self.module, values.pop("x"), **values, **self.options), sources
