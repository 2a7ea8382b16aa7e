"""Makes the edits of a plan, as ops on the tape."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, Module, ShapeError
from headwise._internal.passes import accepts_keyword
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Observer, Op, Role, Signals, Stage, Tape, Value, Walk, broadcast, reshape
from headwise_models._stages.activations import StageReachedError
from headwise_models._stages.applied import AppliedModule, Place
from headwise_models._stages.catalog import Entry, from_read_layout, to_read_layout
from headwise_models._stages.edit_plan import Change, EditPlan
from headwise_models._stages.edits import Add, Apply
from headwise_models._stages.tap import tap


class Absorbed(NamedTuple):
    """Relevance (N,) that an edit kept. If learned positions are added later, `before_positions` is their source."""

    backend: Backend
    values: Array
    before_positions: int | None


class Editor(Observer):
    """Attributes:
    cached: how many tokens of the last source come before those of the next pass.
    inputs: the stages that a module of a later edit reads, by name, once the pass has reached them.
    absorbed: what the edits kept in the reverse passes so far.
    """

    def __init__(self, plan: EditPlan) -> None:
        self.plan, self.cached, self._rows, self._ends = plan, 0, plan.rows, dict[int, int]()
        self.inputs: dict[str, Value | None] = {m.memory.entry.stage.name: None for m in plan.modules if m.memory}
        self.absorbed, self._on_device = list[Absorbed](), dict[tuple[int, Backend, str | None], Any]()

    def wants(self, stage: Stage) -> bool:
        return stage.role is Role.EMBEDDING or stage.name in self.plan.changes or stage.name in self.inputs

    def before(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        # By its layer's name: against a cache, latent attention runs in a stage of another.
        if isinstance(op, AttentionOp) and (hidden := self.plan.hidden.get(stage.name.rpartition(".")[0])):
            backend, (query_count, key_count) = tape.backend, (value.shape[2] for value in inputs[:2] if value)
            masks = [] if op.visibility.mask is None else [op.visibility.mask]
            for each in hidden:
                queries = self._latest(self._put(backend, each.queries), stage.source, query_count)
                keys = self._latest(self._put(backend, each.keys), each.entry.keys_source or 0, key_count)
                hides = (
                    self._put(backend, each.heads)[:, None, None] & queries[:, None, :, None] & keys[:, None, None, :]
                )
                masks.append(~backend.xp.broadcast_to(hides, (*hides.shape[:3], key_count)))
            op.visibility = replace(op.visibility, mask=reduce(and_, masks))
        return inputs

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role is Role.EMBEDDING and self.plan.masks[stage.source] is not None:
            self._rows = output.shape[0]  # a beam search has more than the plan
            self._ends[stage.source] = output.shape[1] + self.cached * (stage.source == len(self.plan.masks) - 1)
        if changes := self.plan.changes.get(stage.name):
            x = to_read_layout(tape, stage, output, self._rows)
            for change in changes:
                x = self._changed(tape, stage, change, x)
            output = from_read_layout(tape, stage, x, output.shape)
        if stage.name in self.inputs:
            self.inputs[stage.name] = to_read_layout(tape, stage, output, self._rows)
        return output

    def _changed(self, tape: Tape, stage: Stage, change: Change, x: Value) -> Value:
        """What an edit keeps is the relevance that arrives at it, less what it passes on."""

        def fitted(array: NDArray[Any], dtype: str | None = None) -> Array:
            found = self._put(tape.backend, array, dtype)
            return self._latest(found, stage.source, x.shape[1]) if "tokens" in change.entry.stage.axes else found

        edit, x = change.edit, self._metered(tape, change.entry, x, -1)
        if isinstance(edit, Apply):
            new = self._applied(tape, stage, change, edit, x)
        else:
            new = Value(fitted(change.value, tape.backend.dtype_name(x.data)))
        chosen = reduce(and_, map(fitted, change.factors or [_EVERYWHERE]))
        changed = tape.apply(None, _AddWhere(chosen) if isinstance(edit, Add) else _SetWhere(chosen), x, new)
        return self._metered(tape, change.entry, changed, 1)

    def _applied(self, tape: Tape, stage: Stage, change: Change, edit: Apply, whole: Value) -> Value:
        backend, who = tape.backend, f"Apply({edit.stage!r})"
        x = (place := Place(*self.plan.catalog.resolve(edit.stage))).cut(tape, whole)
        if change.applied is not None:
            try:
                result = self._module_output(tape, stage, change.applied, x)
            except ShapeError as error:
                raise ShapeError(
                    f"{who}: the stage is {x.shape[-1]} wide, and does not fit the module: {error}"
                ) from None
            except StageReachedError as stop:  # what is explained lies inside the module
                stop.output = self._metered(tape, change.entry, stop.output, 1)
                raise
        elif not backend.owns(returned := _called(edit, backend, x.data)):
            raise ConfigError(f"{who}: the function must return an array of {backend.name!r}, got {returned!r:.80}")
        else:
            result = Value(backend.cast(returned, x.data.dtype))
        if result.shape != x.shape:
            raise ShapeError(f"{who} must keep the stage's shape {x.shape}, and gave {result.shape}")
        if place.head is not None:
            result = reshape(tape, result, *x.shape[:-1], 1, x.shape[-1])
        return result if result.shape == whole.shape else broadcast(tape, result, *whole.shape)

    def _module_output(self, tape: Tape, stage: Stage, applied: AppliedModule, x: Value) -> Value:
        backend, mask, options = tape.backend, self.plan.masks[stage.source], dict[str, Any]()
        if applied.memory and (earlier := self.inputs[applied.memory.entry.stage.name]) is not None:
            options["memory"] = applied.memory.cut(tape, self._metered(tape, applied.memory.entry, earlier, -1))
        has_pads = mask is not None and not mask.all() and "tokens" in applied.place.entry.stage.axes
        if mask is not None and has_pads and accepts_keyword(applied.module, "padding_mask"):
            options["padding_mask"] = self._put(backend, mask)
        module = self._moved(applied.module, backend, backend.dtype_name(x.data))
        return tape.run_under(stage._replace(name=applied.name), module, x, **options)

    def _metered(self, tape: Tape, entry: Entry, x: Value, sign: int) -> Value:
        """What is absorbed inside an applied module is counted once, as the share of its `Apply`."""
        if not tape.recording or entry.stage.role is Role.APPLIED:
            return x
        source = entry.stage.source if self.plan.catalog.is_before_positions(entry) else None
        return tap(tape, x, partial(self._absorb, source, sign))

    def _absorb(self, before_positions: int | None, sign: int, backend: Backend, relevance: Array) -> None:
        by_row = backend.xp.sum(backend.xp.reshape(relevance, (self._rows, -1)), axis=1)
        self.absorbed.append(Absorbed(backend, sign * by_row, before_positions))

    def _latest(self, array: Array, source: int, count: int) -> Array:
        """A stage with `count` tokens holds the latest that its source has reached."""
        end = self._ends.get(source)
        return array if end is None or array.shape[1] == 1 else array[:, end - count : end, ...]

    def _put(self, backend: Backend, array: NDArray[Any], dtype: str | None = None) -> Array:
        """An array of the plan goes to the device once, however many tokens are generated."""
        if (key := (id(array), backend, dtype)) not in self._on_device:
            self._on_device[key] = backend.from_numpy(np.array(array), dtype)
        return self._on_device[key]

    def _moved(self, module: Module, backend: Backend, dtype: str) -> Module:
        if (module.device, module.dtype) == (backend.name, dtype):
            return module
        if (key := (id(module), backend, dtype)) not in self._on_device:
            self._on_device[key] = deepcopy(module).to(backend, dtype)
        moved: Module = self._on_device[key]
        return moved


def _called(edit: Apply, backend: Backend, x: Array) -> Any:
    try:
        return edit.function(backend.copy(x))  # it may work in place
    except TypeError as error:
        error.add_note(f"Apply({edit.stage!r}) gives its function arrays of the model's device, {backend.name!r}")
        raise


_EVERYWHERE = np.ones((1, 1), bool)


class _SetWhere(Op):
    """`new` where `chosen`, and `x` elsewhere."""

    def __init__(self, chosen: Array) -> None:
        self.chosen = chosen

    def forward(self, tape: Tape, x: Array, new: Array) -> Array:
        return tape.backend.xp.where(self.chosen, new, x)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        where = walk.backend.xp.where
        return where(self.chosen, 0.0, grad), where(self.chosen, grad, 0.0) if walk.wants[1] else None

    modified_gradient = relevance = gradient


class _AddWhere(Op):
    """The constant keeps its share of the relevance, as a bias does."""

    linear = True

    def __init__(self, chosen: Array) -> None:
        self.chosen = chosen

    def forward(self, tape: Tape, x: Array, constant: Array) -> Array:
        y = tape.backend.xp.where(self.chosen, x + constant, x)
        if tape.keeps_everything:
            self.x, self.y = x, y
        return y

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return grad, None

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        onward = walk.backend.widen(self.x) * walk.over(relevance, self.y)
        return walk.backend.xp.where(self.chosen, onward, relevance), None
