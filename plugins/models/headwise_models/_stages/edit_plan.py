"""Checks edits against a model's stages and a batch, before any work, and turns their indices into masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, Module, ShapeError
from headwise.ops import Role
from headwise_models._arrays import Flags
from headwise_models._stages.catalog import WEIGHT_AXES, Catalog, Entry, check_index
from headwise_models._stages.edits import Apply, Edit, Hide, ValueEdit


@dataclass(frozen=True, eq=False)
class Change:
    """A `Set`, an `Add` or an `Apply`, in the layout of a read. The chosen part is where all of `factors` are true.

    Attributes:
        before_positions: whether learned positions are added later, so that its share is not theirs.
        input_stage: the earlier stage that its module reads too.
    """

    edit: ValueEdit | Apply
    entry: Entry
    value: NDArray[Any]
    factors: list[Flags]
    before_positions: bool
    input_stage: str | None


@dataclass(frozen=True)
class HiddenKeys:
    """A `Hide`: masks (H,), (N, queries) and (N, keys), any of which may have axes of 1."""

    entry: Entry
    heads: Flags
    queries: Flags
    keys: Flags


class EditPlan:
    """Args:
    masks: for each source of the model, (N, L) and true for real tokens. None stands for an image or a sound.
    later: how many tokens may follow those of the last source, as in generation.

    Attributes:
        changes: by the name of a stage, in order.
        hidden: by the name of an attention layer.
    """

    def __init__(
        self, edits: Sequence[Edit], catalog: Catalog, rows: int, masks: Sequence[Flags | None], later: int = 0
    ) -> None:
        self.edits, self.catalog, self.rows, self.masks, self.later = edits, catalog, rows, masks, later
        self.changes, self.hidden = defaultdict[str, list[Change]](list), defaultdict[str, list[HiddenKeys]](list)
        for edit in edits:
            if isinstance(edit, Hide):
                for hidden in self._hidden_keys(edit):
                    self.hidden[hidden.entry.stage.name.rpartition(".")[0]].append(hidden)
            elif isinstance(edit, ValueEdit | Apply):
                for change in self._changes(edit):
                    self.changes[change.entry.stage.name].append(change)

    @property
    def applies(self) -> list[Apply]:
        return [edit for edit in self.edits if isinstance(edit, Apply)]

    @property
    def names_tokens(self) -> bool:
        return any(vars(edit).get(name) is not None for edit in self.edits for name in ("tokens", "keys", "queries"))

    def only_at(self, tokens: Flags) -> Self:
        """The plan with each change kept to these tokens, (N, L), which may differ from row to row."""
        plan = copy(self)
        plan.changes = defaultdict(list)
        for name, own in self.changes.items():
            plan.changes[name] = [replace(change, factors=[*change.factors, tokens[..., None]]) for change in own]
        return plan

    def select(self, rows: Sequence[int]) -> Self:
        """The plan for some rows, without the columns that are pads in all of them."""
        if list(rows) == list(range(self.rows)) and all(m is None or m.any(axis=0).all() for m in self.masks):
            return self
        kept = [None if mask is None else mask[list(rows)].any(axis=0) for mask in self.masks]

        def cut(array: NDArray[Any], source: int | None) -> NDArray[Any]:
            if len(array) > 1:  # a row may be several windows
                array = array.reshape(self.rows, -1, *array.shape[1:])[list(rows)].reshape(-1, *array.shape[1:])
            return array if source is None or kept[source] is None or array.shape[1] == 1 else array[:, kept[source]]

        def cut_change(change: Change) -> Change:
            source = change.entry.stage.source if "tokens" in change.entry.stage.axes else None
            return replace(change, value=cut(change.value, source), factors=[cut(x, source) for x in change.factors])

        def cut_keys(each: HiddenKeys) -> HiddenKeys:
            return replace(
                each, queries=cut(each.queries, each.entry.stage.source), keys=cut(each.keys, each.entry.keys_source)
            )

        plan = copy(self)
        plan.rows, plan.masks = len(rows), [m if m is None else cut(m, source) for source, m in enumerate(self.masks)]
        plan.changes = defaultdict(list, {name: [*map(cut_change, own)] for name, own in self.changes.items()})
        plan.hidden = defaultdict(list, {name: [*map(cut_keys, own)] for name, own in self.hidden.items()})
        return plan

    def _changes(self, edit: ValueEdit | Apply) -> Iterator[Change]:
        who, (entry, head, unit) = f"{type(edit).__name__}({edit.stage!r})", self.catalog.resolve(edit.stage)
        if entry.stage.axes == WEIGHT_AXES:
            raise ConfigError(f"{who}: attention weights can only be read; Hide takes keys out of them")
        value, units = (edit.value, edit.units) if isinstance(edit, ValueEdit) else (np.zeros(()), None)
        if (head is not None and edit.heads is not None) or (unit is not None and units is not None):
            raise ConfigError(f"{who}: that name says which {'unit' if head is None else 'head'} already")
        if 1 < value.ndim == len(entry.shape) - 1 and (head, unit) != (None, None):  # as that name is read
            value = np.expand_dims(value, -1 if head is None else -2)
        for own, heads in self._by_stage(who, entry, edit.heads if head is None else (head,)):
            if own is not entry and (value.ndim > 1 or isinstance(edit, Apply)):
                raise ConfigError(f"{who}: that head is in {own.stage.name}; read and edit that stage")
            factors = self._factors(who, own, heads, units if unit is None else (unit,), edit.tokens)
            later = [e for e in self.catalog.having(Role.POSITIONS) if self.catalog.comes_before(own, e)]
            is_early = any(e.stage.source == own.stage.source for e in later)
            checked = self._value(who, own, value, edit.tokens)
            yield Change(edit, own, checked, factors, is_early, input_stage(edit, self.catalog))

    def _by_stage(self, who: str, entry: Entry, heads: Any) -> list[tuple[Entry, Any]]:
        """An index past a stage's own heads counts through the block's, as `top_heads` does."""
        block = self.catalog.heads_of(entry.stage.layer) if entry.stage.role is Role.HEADS else []
        if not heads or entry.heads is None or len(block) <= entry.heads:
            return [(entry, heads)]
        found = defaultdict[str, list[int]](list)
        for head in heads:
            own, index = (
                (entry, head) if head < entry.heads else block[check_index(who, "head", head, len(block), "the layer")]
            )
            found[own.stage.name].append(index)
        return [(self.catalog.entries[name], indices) for name, indices in found.items()]

    def _factors(self, who: str, entry: Entry, heads: Any, units: Any, tokens: Any) -> list[Flags]:
        axes, width, factors = entry.stage.axes, entry.shape[-1], []
        if heads is not None and entry.heads is None:
            raise ConfigError(f"{who}: this stage has no heads; its axes are {axes}")
        if heads is not None and "heads" not in axes:  # side by side, so `units` counts within each
            chosen = _chosen(who, "head", heads, entry.heads or 1)
            factors.append(np.outer(chosen, _chosen(who, "unit", units, width // len(chosen))).ravel())
        else:
            if heads is not None:
                factors.append(_chosen(who, "head", heads, entry.heads or 1)[:, None])
            if units is not None:
                factors.append(_chosen(who, "unit", units, width))
        if "tokens" in axes:
            chosen = self._tokens(who, tokens, entry, entry.stage.source)
            factors.append(chosen.reshape(*chosen.shape, *[1] * (len(axes) - 2)))
        elif tokens is not None:
            raise ConfigError(f"{who}: this stage has no tokens; its axes are {axes}")
        return [factor.reshape((1,) * (len(axes) - factor.ndim) + factor.shape) for factor in factors]

    def _value(self, who: str, entry: Entry, given: NDArray[Any], tokens: Any) -> NDArray[Any]:
        axes, mask, shape = (
            entry.stage.axes,
            self.masks[entry.stage.source],
            [self.rows * entry.shape[0], *entry.shape[1:]],
        )
        value = given.reshape((1,) * (len(shape) - given.ndim) + given.shape)
        if "tokens" in axes and mask is not None:
            later = self._later(entry.stage.source)
            shape[1] = mask.shape[1] + later
            if value.shape[1] == mask.shape[1] > 1:
                if len(value) == 1 and not mask.all() and (tokens is None or max(tokens, default=-1) >= 0):
                    raise ShapeError(
                        f"{who}: value has the tokens of one prompt, and these prompts differ in length, so its tokens "
                        "are not theirs. Give the one token's value, as value[0, 2], or count tokens from the end"
                    )
                if later and tokens is None:
                    raise ShapeError(
                        f"{who}: value has an entry for each token of the prompt, but tokens=None covers the new "
                        f"tokens too; give tokens=range({value.shape[1]})"
                    )
                value = np.pad(value, [(0, later * (axis == 1)) for axis in range(value.ndim)])
        if value.ndim > len(shape) or any(own not in (1, size) for own, size in zip(value.shape, shape, strict=True)):
            raise ShapeError(
                f"{who}: value has the shape {given.shape}, which does not broadcast to the whole stage, "
                f"({', '.join(axes)}) = {tuple(shape)}"
            )
        return value

    def _hidden_keys(self, edit: Hide) -> Iterator[HiddenKeys]:
        who, entry = f"Hide({edit.layer!r})", self.catalog.attention(edit.layer)
        if "tokens" not in entry.stage.axes:
            raise ConfigError(f"{who}: this layer attends within windows, so its keys have no indices; use Set")
        head = self.catalog.resolve(edit.layer)[1] if isinstance(edit.layer, str) else None
        for own, heads in self._by_stage(who, entry, edit.heads if head is None else (head,)):
            chosen = np.ones(1, bool) if heads is None else _chosen(who, "head", heads, own.heads or 1)
            queries = (
                np.ones((1, 1), bool)
                if edit.queries is None
                else self._tokens(who, edit.queries, own, own.stage.source)
            )
            yield HiddenKeys(own, chosen, queries, self._tokens(who, edit.keys, own, own.keys_source or 0))

    def _tokens(self, who: str, indices: Any, entry: Entry, source: int) -> Flags:
        """It broadcasts to (N, all the tokens that the source will have)."""
        if (mask := self.masks[source]) is None:
            return np.ones((1, 1), bool) if indices is None else _chosen(who, "token", indices, entry.shape[1])[None]
        chosen = mask.copy()
        for row, real in enumerate(mask if indices is not None else ()):
            whose = "the prompt" if self.rows == 1 else f"prompts[{row}]"
            chosen[row, real] = _chosen(who, "token", indices, int(real.sum()), whose)
        return np.pad(chosen, ((0, 0), (0, self._later(source))), constant_values=indices is None)

    def _later(self, source: int) -> int:
        return self.later if source == len(self.masks) - 1 else 0


def input_stage(edit: Edit, catalog: Catalog) -> str | None:
    """The earlier stage that the module of an `Apply` reads too, as a transcoder does."""
    if not (isinstance(edit, Apply) and isinstance(edit.function, Module)):
        return None
    if (name := getattr(edit.function, "input_stage", None)) is None:
        return None
    if not catalog.comes_before(read := catalog.resolve(name)[0], catalog.resolve(edit.stage)[0]):
        raise ConfigError(f"Apply({edit.stage!r}): its module reads {name!r}, which does not come before that stage")
    return read.stage.name


def _chosen(who: str, noun: str, indices: Any, count: int, whose: str = "the stage") -> Flags:
    flags = np.full(count, indices is None)
    flags[[check_index(who, noun, index, count, whose) for index in indices or ()]] = True
    return flags
