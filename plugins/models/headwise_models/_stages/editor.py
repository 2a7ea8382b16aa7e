"""Makes the edits of a plan, as ops on the tape."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, Module, ShapeError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Observer, Op, Role, Signals, Stage, Tape, Value, Walk
from headwise.passes import takes
from headwise_models._stages.catalog import from_read_layout, to_read_layout
from headwise_models._stages.edit_plan import Change, EditPlan
from headwise_models._stages.edits import Add, Apply
from headwise_models._stages.tap import tap


class Absorbed(NamedTuple):
    """Relevance (N,) that an edit kept."""

    backend: Backend
    values: Array
    before_positions: bool


class Editor(Observer):
    """Attributes:
    cached: how many tokens of the last source come before those of the next pass.
    inputs: the stages that a module of a later edit reads, by name, once the pass has reached them.
    absorbed: what the edits kept in the reverse passes so far.
    """

    def __init__(self, plan: EditPlan) -> None:
        self.plan, self.cached, self._rows, self._ends = plan, 0, plan.rows, dict[int, int]()
        self.inputs: dict[str, Value | None] = {
            c.input_stage: None for own in plan.changes.values() for c in own if c.input_stage
        }
        self.absorbed, self._on_device = list[Absorbed](), dict[tuple[int, Backend, str | None], Any]()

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

        edit, passed_on = change.edit, partial(tap, tape, listener=partial(self._absorb, change, -1))
        if isinstance(edit, Apply):
            new = self._applied(tape, stage, change, edit, x := passed_on(x), passed_on)
        else:
            x, new = passed_on(x), Value(fitted(change.value, tape.backend.dtype_name(x.data)))
        chosen = reduce(and_, map(fitted, change.factors or [_EVERYWHERE]))
        changed = tape.apply(None, _AddWhere(chosen) if isinstance(edit, Add) else _SetWhere(chosen), x, new)
        return tap(tape, changed, partial(self._absorb, change, 1))

    def _applied(
        self, tape: Tape, stage: Stage, change: Change, edit: Apply, x: Value, passed_on: Callable[[Value], Value]
    ) -> Value:
        backend, function, who = tape.backend, edit.function, f"Apply({edit.stage!r})"
        if isinstance(function, Module):
            options: dict[str, Any] = {}
            if change.input_stage is not None and (earlier := self.inputs[change.input_stage]) is not None:
                options["memory"] = passed_on(earlier)
            mask = self.plan.masks[stage.source]
            if mask is not None and not mask.all() and takes(function, "padding_mask"):
                options["padding_mask"] = mask
            try:
                result = tape.run_under(stage, self._moved(function, backend, backend.dtype_name(x.data)), x, **options)
            except ShapeError as error:
                raise ShapeError(
                    f"{who}: the stage is {x.shape[-1]} wide, and does not fit the module: {error}"
                ) from None
        elif not backend.owns(returned := function(backend.copy(x.data))):  # it may work in place
            raise ConfigError(f"{who}: the function must return an array of {backend.name!r}, got {returned!r:.80}")
        else:
            result = Value(backend.cast(returned, x.data.dtype))
        if result.shape != x.shape:
            raise ShapeError(f"{who} must keep the stage's shape {x.shape}, and gave {result.shape}")
        return result

    def _absorb(self, change: Change, sign: int, backend: Backend, relevance: Array) -> None:
        by_row = backend.xp.sum(backend.xp.reshape(relevance, (self._rows, -1)), axis=1)
        self.absorbed.append(Absorbed(backend, sign * by_row, change.before_positions))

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
