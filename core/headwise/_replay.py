"""Records the first one-token step of a generation, so that a backend can run the later ones without the modules.

A recording is used only if all of it is accounted for. Every module must say that it is `replayable`, every op must be
one that has an `Instruction`, and every value must come from the input, a parameter, a cache or `Tape.by_position`.
Anything else, and any observer, leaves the generation on the ordinary path.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from headwise._modules.cache import TokenCache
from headwise._modules.rope import RoPE
from headwise._op import Op
from headwise._ops.attention import AttentionOp
from headwise._ops.elementwise import ActivationOp, AddOp, GateOp
from headwise._ops.layout import _Reshape
from headwise._ops.linear import LinearOp
from headwise._ops.norm import NormOp
from headwise._ops.rope import RopeOp
from headwise._parameter import Parameter
from headwise._tape import Keep, MarkOp, Observer, Tape
from headwise._value import Value
from headwise.backend import Array, Backend, Instruction, RecordedStep, StepRunner

_Source = Callable[[int], Sequence[Array]]  # from how many steps have passed since the recording, to some inputs
_PLAIN: dict[type[Op], Callable[[Any], tuple[Any, ...]]] = {
    LinearOp: lambda op: ("linear",),
    AddOp: lambda op: ("add",),
    ActivationOp: lambda op: ("activation", op.kind),
    GateOp: lambda op: ("gated_activation", op.kind),
}


class Stepper:
    """Runs `wiring(tape, x)` on a sequence's prompt and then on each new token, and keeps nothing for a reverse pass.

    `wiring` makes `x` an input of the tape, and hands its caches to modules that it runs there. `steps` is the most
    calls that will be made.
    """

    def __init__(
        self, backend: Backend, wiring: Callable[[Tape, Array], Value], steps: int, observers: Sequence[Observer] = ()
    ) -> None:
        self._backend, self._wiring, self._steps, self._observers = backend, wiring, steps, observers
        self._worth_recording = steps > 2 and type(backend).replay is not Backend.replay
        self._replay: tuple[_Recorder, StepRunner] | None = None

    def __call__(self, x: Array) -> Array:
        plain = not self._observers and tuple(x.shape[:-1]) == (1, 1)
        if plain and self._replay is not None:
            if not self._replay[0].has_the_same_weights():
                self._replay, self._worth_recording = None, True
            elif (y := self._replayed(*self._replay, x)) is not None:
                return y
        records = plain and self._worth_recording
        tape = _Recorder(self._backend) if records else Tape(self._backend, Keep.NOTHING, self._observers)
        result = self._wiring(tape, x)
        tape.commit()
        if isinstance(tape, _Recorder):
            step, self._worth_recording = tape.finish(result), False
            if step is not None and (runner := self._backend.replay(step, self._steps)) is not None:
                self._replay = tape, runner
        return result.data

    def _replayed(self, record: _Recorder, runner: StepRunner, x: Array) -> Array | None:
        """None if a cache has to grow first, which the ordinary path sees to."""
        pasts = [past for cache in record.caches if (past := cache._with_room()) is not None]
        if len(pasts) < len(record.caches):
            return None
        passed = record.caches[0].offset - record.offset
        y = runner([x, *(array for source in record.sources for array in source(passed))], pasts)
        for cache, past in zip(record.caches, pasts, strict=True):
            cache._count_in(past)
        return y


class _Recorder(Tape):
    """An ordinary pass that also writes down what it does."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, Keep.NOTHING)
        self.caches: list[TokenCache] = []
        self.sources: list[_Source] = []
        self.offset, self._whole = 0, True
        self._numbers: dict[Value, int] = {}
        self._inputs: list[Value] = []
        self._weights: dict[Value, Parameter] = {}
        self._instructions: list[Instruction] = []
        self._tables: dict[object, list[Value]] = {}
        self._rotating: tuple[RoPE, Any] | None = None
        self._extended: dict[Value, Value] = {}  # from all of a cache's keys, or values, to the new one

    def finish(self, result: Value) -> RecordedStep | None:
        if not (self._whole and self.caches and result in self._numbers):
            return None
        numbers = self._numbers
        shapes, weights = [value.shape for value in numbers], {numbers[value]: value.data for value in self._weights}
        return RecordedStep(self._instructions, shapes, weights, [numbers[x] for x in self._inputs], numbers[result])

    def has_the_same_weights(self) -> bool:
        return all(parameter.stored is value.data for value, parameter in self._weights.items())

    def input(self, array: Array, *arguments: Any, **options: Any) -> Value:
        value = super().input(array, *arguments, **options)
        self._whole &= not self._inputs
        return self._given(value)

    def parameter(self, parameter: Parameter | None, **options: Any) -> Value | None:
        if (value := super().parameter(parameter, **options)) is not None and parameter is not None:
            self._weights[value] = parameter
            self._number(value)
        return value

    def by_position(self, make: Callable[[Any], Array], positions: Any) -> Value:
        self.sources.append(lambda passed: [make(positions + passed)])
        return self._given(super().by_position(make, positions))

    def run(self, name: str, module: Any, *values: Any, **options: Any) -> Value:
        self._admit(module)
        self._rotating = (module, options.get("positions")) if type(module) is RoPE else None
        return super().run(name, module, *values, **options)

    def block(self, name: str, index: int, module: Any, x: Value, **options: Any) -> Value:
        self._admit(module)
        return super().block(name, index, module, x, **options)

    def apply(self, name: str | None, op: Op, *values: Value | None, **options: Any) -> Value:
        result = super().apply(name, op, *values, **options)
        if self._whole:
            self._note(op, values, result)
        return result

    def apply_many(self, name: str | None, op: Op, *values: Value | None, **options: Any) -> list[Value]:
        self._whole = False
        return super().apply_many(name, op, *values, **options)

    def _extends(self, cache: Any, new: Sequence[Value], whole: Sequence[Value]) -> None:
        self._whole &= len(new) == 2 and cache not in self.caches and not self._extended
        self.offset = self.offset if self.caches else cache.offset
        self.caches.append(cache)
        self._extended = dict(zip(whole, new, strict=True))

    def _admit(self, module: Any) -> None:
        self._whole &= (
            vars(type(module)).get("replayable", False) and not module._is_foreign and "wire" not in vars(module)
        )

    def _note(self, op: Any, values: Sequence[Any], result: Value) -> None:
        if type(op) in _PLAIN:
            kernel, *options = _PLAIN[type(op)](op)
            self._write(kernel, result, values, *options)
        elif type(op) in (_Reshape, MarkOp):
            self._write("reshape", result, values, result.shape)
        elif type(op) is NormOp:
            x, weight, bias = values
            scale = self._write("shift", Value(op.scale), [weight], op.offset) if op.offset else weight
            self._write("norm", result, [x, scale, bias], op.eps, op.center)
        elif type(op) is RopeOp and (tables := self._tables_of(op, values[0])):
            self._write("rope", result, [values[0], *tables], op.turn[2])
        elif type(op) is AttentionOp and self._sees_its_cache(op, values):
            self._write("attend", result, [values[0], *self._extended.values()], len(self.caches) - 1, op.scale)
            self._extended = {}
        else:
            self._whole = False

    def _sees_its_cache(self, op: AttentionOp, values: Sequence[Value | None]) -> bool:
        plain = list(values[1:3]) == list(self._extended) and op.call.is_decoding_step
        return plain and op.visibility.window == self.caches[-1]._window

    def _tables_of(self, op: RopeOp, x: Value) -> list[Value] | None:
        """cos and sin, as inputs that all layers with this RoPE share."""
        rope, positions = self._rotating or (None, None)
        if rope is None or positions is None or positions.shape != (1,) or not rope._scaling.is_steady:
            return None
        backend, width, dtype = self.backend, x.shape[-1], self.backend.dtype_name(op.turn[0])
        if (key := (rope, width, int(positions[0]))) not in self._tables:
            self._tables[key] = [self._given(Value(table)) for table in op.turn[:2]]
            self.sources.append(lambda passed: rope._tables(backend, dtype, width, positions + passed))
        return self._tables[key]

    def _write(self, kernel: str, result: Value, operands: Sequence[Value | None], *options: Any) -> Value:
        self._whole &= all(value is None or value in self._numbers for value in operands)
        inputs = tuple(None if value is None else self._numbers.get(value) for value in operands)
        self._instructions.append(Instruction(kernel, self._number(result), inputs, options))
        return result

    def _given(self, value: Value) -> Value:
        self._inputs.append(value)
        self._number(value)
        return value

    def _number(self, value: Value) -> int:
        return self._numbers.setdefault(value, len(self._numbers))
