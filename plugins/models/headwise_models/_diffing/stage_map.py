"""Pairs our stages with the modules of the same model in PyTorch, through the family's table.

A stage that has a weight is the output of the module that holds that weight. The stage before it, which may have
none, is that module's input.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import Module, Parameter
from headwise.backend import Array
from headwise.ops import MarkOp, Observer, Op, Stage, Tape, Value
from headwise_models._checkpoints.table import Place, places
from headwise_models._family import Plan


class Heard(NamedTuple):
    input: NDArray[Any]
    output: NDArray[Any]


class StageMap(Observer):
    """It runs `module` on `x` to learn the stages. `present` are the names of the other side's modules."""

    def __init__(self, plan: Plan, module: Module, x: Array, present: Collection[str]) -> None:
        self._plan, self._present = plan, present
        self._weights = defaultdict[int, list[str]](list)
        for path, part in plan.network.named_modules():
            if isinstance(weight := getattr(part, "weight", None), Parameter):
                self._weights[id(weight.data)].append(f"{path}.weight")
        self._ours: dict[str, NDArray[Any]] = {}
        self._outputs: dict[str, tuple[str, Place]] = {}
        self._inputs: dict[str, str] = {}
        tape = Tape(module.backend, observers=[self])
        end = module.wire(tape, tape.input(x)).data
        self._ours["(output)"] = module.backend.to_numpy(end)

    @property
    def wanted(self) -> set[str]:
        return {name for name, _ in self._outputs.values()}

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if isinstance(op, MarkOp):
            return output
        if inputs[0] is not None and (found := next(self._counterparts(inputs[1:]), None)):
            self._outputs[stage.name] = found
            if self._ours:
                before, value = next(reversed(self._ours.items()))
                given = tape.backend.to_numpy(inputs[0].data)
                if any(np.array_equal(layout, value) for layout in _layouts(given, value.shape)):
                    self._inputs[before] = found[0]
        self._ours[stage.name] = tape.backend.to_numpy(output.data)
        return output

    def translate(self, heard: Mapping[str, Heard], logits: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The other side's arrays, under our names and in our shapes. What fits no stage is left out."""
        theirs = {stage: heard[name].input for stage, name in self._inputs.items() if name in heard}
        theirs |= {stage: _share(heard[n].output, place) for stage, (n, place) in self._outputs.items() if n in heard}
        *_, last, end = self._ours
        # BART adds its head's bias outside the module that has the weight.
        theirs |= dict.fromkeys([last, end] if np.array_equal(self._ours[last], self._ours[end]) else [end], logits)
        found = {}
        for stage, array in theirs.items():
            ours = self._ours[stage]
            ends = [array[:, -1:], array[:, 0]] if array.ndim == 3 else []  # a head reads one token
            fitting = [*_layouts(array, ours.shape), *(end for end in ends if end.shape == ours.shape)]
            if fitting:  # several fit if there are as many heads as tokens
                found[stage] = np.ascontiguousarray(min(fitting, key=lambda each: np.abs(each - ours).sum()))
        return found

    def _counterparts(self, values: Sequence[Value | None]) -> Iterator[tuple[str, Place]]:
        prefixes = self._plan.prefixes or [""]
        for value in filter(None, values):
            for name in self._weights.get(id(value.data), ()):
                spellings = places(self._plan.tensors, name, value.shape)
                if any(place.form.stack for place in spellings):  # an expert may get its tokens in any order
                    continue
                for place in spellings:
                    stored = place.tensor.removesuffix(".weight")
                    for theirs in (stored, *(prefix + stored.removeprefix(prefixes[-1]) for prefix in prefixes)):
                        if theirs in self._present:
                            yield theirs, place


def _share(output: NDArray[Any], place: Place) -> NDArray[Any]:
    """Our part of the output of a module that holds several of our weights."""
    output = np.moveaxis(output, 1, -1) if place.form.row else output  # a convolution has its channels first
    columns = output.reshape(-1, output.shape[-1]).T
    plain = replace(place.form, transposed=False, row=None)
    part = replace(place, form=plain, shape=(place.shape[0], columns.shape[1]))
    return part.cut(columns).T.reshape(*output.shape[:-1], -1) if part.stored_shape == columns.shape else output


def _layouts(array: NDArray[Any], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    """The ways in which `array` may be the same thing as one of `shape`."""
    if array.size != np.prod(shape) or array.ndim < 2:
        return
    if array.shape[0] == shape[0] or (2 in (array.ndim, len(shape)) and array.shape[-1] == shape[-1]):
        yield array.reshape(shape)
    if len(shape) == 4 and array.shape[:2] == (shape[0], shape[2]):  # ours has its heads before its tokens
        yield array.reshape(shape[0], shape[2], shape[1], shape[3]).swapaxes(1, 2)
