"""Checks edits against a model and a batch, and makes them as ops on the tape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, ShapeError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Op, Role, Signals, Tape, Value, Walk
from headwise.passes import Observer, Stage
from headwise_models._errors import PromptError
from headwise_models._explaining.catalog import WEIGHT_AXES, Catalog, Entry, as_read, as_run
from headwise_models._explaining.edits import Add, Change, Edit, Hide, Indices

Flags: TypeAlias = NDArray[np.bool_]


class Places(NamedTuple):
    """The tokens of one input: `real` (N, L) is false at the prompts' pads, and up to `later` tokens follow them."""

    real: Flags
    later: int = 0


class Taken(NamedTuple):
    """The relevance (N,) that one edit kept. It is `early` if it comes before the positions are added."""

    values: Array
    early: bool


@dataclass(frozen=True)
class _Part:
    """A `Set` or an `Add` in the layout of a read. The chosen part is where all of `factors` are true."""

    adds: bool
    value: NDArray[Any]
    factors: list[Flags]
    early: bool


class Editor(Observer):
    """Args:
    places: for each input of the network. None stands for a picture, whose stages each have tokens of their own.

    Attributes:
        cached: how many tokens of the last input come before those of the next pass.
    """

    def __init__(self, edits: Sequence[Edit], catalog: Catalog, rows: int, places: Sequence[Places | None]) -> None:
        self._catalog, self._rows, self._places = catalog, rows, places
        self.cached, self._ends = 0, dict[int, int]()
        self.parts: dict[str, list[_Part]] = {}
        self._hidden: dict[str, list[tuple[Flags, Flags, Flags, int]]] = {}
        self.taken: list[Taken] = []
        for edit in edits:
            if isinstance(edit, Hide):
                self._plan_hiding(edit)
            else:
                self.parts.setdefault(edit.stage, []).append(self._plan(edit))

    def before(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        # By its layer's name: against a cache, latent attention runs in a stage of another.
        if isinstance(op, AttentionOp) and (hidden := self._hidden.get(stage.name.rpartition(".")[0])):
            query_count, key_count = (value.shape[2] for value in inputs[:2] if value is not None)
            seen = np.ones((1, 1, 1, key_count), bool)
            for heads, queries, keys, source in hidden:
                asking, asked = self._latest(queries, stage.source, query_count), self._latest(keys, source, key_count)
                seen = seen & ~(heads[:, None, None] & asking[:, None, :, None] & asked[:, None, None, :])
            mask, own = tape.backend.from_numpy(seen), op.visibility.mask
            op.visibility = replace(op.visibility, mask=mask if own is None else mask & own)
        return inputs

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        backend = tape.backend
        if stage.role is Role.EMBEDDING and self._places[stage.source] is not None:
            self._ends[stage.source] = output.shape[1] + (self.cached if stage.source == len(self._places) - 1 else 0)
        for part in self.parts.get(stage.name, ()):
            shape = tuple(as_read(backend, stage, output.data, self._rows).shape)
            arrays, chosen = [part.value, *part.factors], backend.from_numpy(np.ones((1,) * len(shape), bool))
            if "tokens" in self._catalog.entries[stage.name].stage.axes:
                arrays = [self._latest(array, stage.source, shape[1]) for array in arrays]
            for factor in arrays[1:]:
                chosen = chosen & backend.from_numpy(np.array(factor))
            value = backend.from_numpy(np.array(arrays[0]), backend.dtype_name(output.data))
            spread = (as_run(backend, stage, backend.xp.broadcast_to(a, shape), output.shape) for a in (chosen, value))
            output = tape.apply(None, _EditOp(part, self._rows, self.taken, *spread), output)
        return output

    def _latest(self, array: NDArray[Any], source: int, count: int) -> NDArray[Any]:
        """A stage with `count` tokens holds the latest that its input has reached."""
        end = self._ends.get(source)
        return array if end is None or array.shape[1] == 1 else array[:, end - count : end]

    def _plan(self, edit: Change) -> _Part:
        entry, who = self._catalog.named(edit.stage), f"{type(edit).__name__}({edit.stage!r})"
        axes, width = entry.stage.axes, entry.shape[-1]
        if axes == WEIGHT_AXES:
            raise ConfigError(f"{who}: attention weights can only be read; Hide takes keys out of them")
        shape, factors = [self._rows * entry.shape[0], *entry.shape[1:]], []
        if edit.heads is not None and entry.heads is None:
            raise ConfigError(f"{who}: this stage has no heads; its axes are {axes}")
        if edit.heads is not None and "heads" not in axes:  # side by side, so `units` counts within each
            heads = _chosen(who, "head", edit.heads, entry.heads or 1)
            factors.append(np.outer(heads, _chosen(who, "unit", edit.units, width // len(heads))).ravel())
        else:
            if edit.heads is not None:
                factors.append(_chosen(who, "head", edit.heads, entry.heads or 1)[:, None])
            if edit.units is not None:
                factors.append(_chosen(who, "unit", edit.units, width))
        value, places = edit.value, self._places[entry.stage.source]
        if "tokens" in axes:
            tokens = self._tokens(who, edit.tokens, entry, entry.stage.source)
            factors.append(tokens.reshape(*tokens.shape, *[1] * (len(shape) - 2)))
        elif edit.tokens is not None:
            raise ConfigError(f"{who}: this stage has no tokens; its axes are {axes}")
        value = value.reshape((1,) * (len(shape) - value.ndim) + value.shape)
        if "tokens" in axes and places is not None:
            shape[1] = places.real.shape[1] + places.later
            if places.later and value.shape[1] == places.real.shape[1] > 1:
                if edit.tokens is None:
                    raise ShapeError(
                        f"{who}: value has an entry for each token of the prompt, but tokens=None covers the new "
                        f"tokens too; give tokens=range({value.shape[1]})"
                    )
                value = np.pad(value, [(0, places.later * (axis == 1)) for axis in range(value.ndim)])
        if value.ndim > len(shape) or any(own not in (1, size) for own, size in zip(value.shape, shape, strict=True)):
            raise ShapeError(
                f"{who}: value has the shape {edit.value.shape}, which does not broadcast to the whole stage, "
                f"({', '.join(axes)}) = {tuple(shape)}"
            )
        later = list(self._catalog.entries.values())[list(self._catalog.entries).index(edit.stage) + 1 :]
        early = any(e.stage.role is Role.POSITIONS and e.stage.source == entry.stage.source for e in later)
        ranked = [factor.reshape((1,) * (len(shape) - factor.ndim) + factor.shape) for factor in factors]
        return _Part(isinstance(edit, Add), value, ranked, early)

    def _plan_hiding(self, edit: Hide) -> None:
        entry, who = self._catalog.attention(edit.layer), f"Hide({edit.layer!r})"
        source = entry.keys_source or 0
        if "tokens" not in entry.stage.axes:
            raise ConfigError(f"{who}: this layer attends within windows, so its keys have no indices; use Set")
        heads = np.ones(1, bool) if edit.heads is None else _chosen(who, "head", edit.heads, entry.heads or 1)
        queries = self._tokens(who, edit.queries, entry, entry.stage.source) if edit.queries is not None else None
        keys = self._tokens(who, edit.keys, entry, source)
        plan = heads, np.ones((1, 1), bool) if queries is None else queries, keys, source
        self._hidden.setdefault(entry.stage.name.rpartition(".")[0], []).append(plan)

    def _tokens(self, who: str, indices: Indices, entry: Entry, source: int) -> Flags:
        """It broadcasts to (N, all the tokens that the input will have)."""
        if (places := self._places[source]) is None:
            return np.ones((1, 1), bool) if indices is None else _chosen(who, "token", indices, entry.shape[1])[None]
        chosen = places.real.copy()
        for row, real in enumerate(places.real if indices is not None else ()):
            whose = "the prompt" if self._rows == 1 else f"prompts[{row}]"
            chosen[row, real] = _chosen(who, "token", indices, int(real.sum()), whose)
        return np.pad(chosen, ((0, 0), (0, places.later)), constant_values=indices is None)


def _chosen(who: str, noun: str, indices: Any, count: int, whose: str = "the stage") -> Flags:
    flags = np.full(count, indices is None)
    for index in indices or ():
        if not -count <= index < count:
            error = PromptError if noun == "token" else ConfigError
            raise error(f"{who}: there is no {noun} {index}; {whose} has {count}, numbered from 0")
        flags[index] = True
    return flags


class _EditOp(Op):
    """`value` is a constant, and keeps its share of the relevance as a bias does. That share is put in `taken`."""

    def __init__(self, part: _Part, rows: int, taken: list[Taken], chosen: Array, value: Array) -> None:
        self.part, self.rows, self.taken, self.chosen, self.value = part, rows, taken, chosen, value

    def forward(self, tape: Tape, x: Array) -> Array:
        y = tape.backend.xp.where(self.chosen, x + self.value if self.part.adds else self.value, x)
        if tape.keeps_everything:
            self.x, self.y = x, y
        return y

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        self._keep(walk.backend, grad * walk.backend.widen(self.value))
        return (grad if self.part.adds else walk.backend.xp.where(self.chosen, 0.0, grad),)

    modified_gradient = gradient

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        backend = walk.backend
        onward = backend.widen(self.x) * walk.over(relevance, self.y) if self.part.adds else 0.0
        self._keep(backend, relevance - onward)
        return (backend.xp.where(self.chosen, onward, relevance),)

    def _keep(self, backend: Backend, share: Array) -> None:
        kept = backend.xp.reshape(backend.xp.where(self.chosen, share, 0.0), (self.rows, -1))
        self.taken.append(Taken(backend.xp.sum(kept, axis=1), self.part.early))
