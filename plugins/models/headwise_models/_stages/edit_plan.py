"""Checks edits against a model's stages and a batch, before any work, and turns their indices into masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, Module, ShapeError
from headwise._internal.passes import accepts_keyword
from headwise.ops import Role
from headwise_models._arrays import Flags
from headwise_models._stages.applied import AppliedModule
from headwise_models._stages.catalog import WEIGHT_AXES, Catalog, Entry, check_index, named_once
from headwise_models._stages.edits import Apply, Edit, Hide, ValueEdit


@dataclass(frozen=True, eq=False)
class Change:
    """A `Set`, an `Add` or an `Apply`, in the layout of a read. The chosen part is where all of `factors` are true."""

    edit: ValueEdit | Apply
    entry: Entry
    value: NDArray[Any]
    factors: list[Flags]
    applied: AppliedModule | None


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
    def modules(self) -> list[AppliedModule]:
        return [change.applied for own in self.changes.values() for change in own if change.applied]

    @property
    def linked_layers(self) -> set[int | None]:
        """The blocks that a module's memory leaves or enters. None of them can run again by itself."""
        ends = ({each.place.entry.stage.layer, each.memory.entry.stage.layer} for each in self.modules if each.memory)
        return {layer for pair in ends if len(pair) > 1 for layer in pair}

    @property
    def applied_width(self) -> int:
        """How many numbers the stages of the applied modules have for each token."""
        return sum(prod(entry.shape[2:]) for entry in self.catalog.having(Role.APPLIED))

    @property
    def mixes_tokens(self) -> bool:
        """Whether an applied module needs every token at each step of a generation, so that no cache can serve."""
        return any(each.mixes_tokens for each in self.modules)

    @property
    def names_tokens(self) -> bool:
        return any(vars(edit).get(name) is not None for edit in self.edits for name in ("tokens", "keys", "queries"))

    def check_causal(self) -> None:
        """For one pass that stands for several steps of a generation."""
        for each in self.modules:
            if self._later(each.place.entry.stage.source) and each.looks_ahead:
                raise ConfigError(
                    f"Apply({each.name!r}): {type(each.module).__name__} lets a token see those after it, so one pass "
                    "cannot explain several tokens of an answer. Make it causal, or explain one token at a time"
                )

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
        named_once(who, "head", head, edit.heads)
        named_once(who, "unit", unit, units)
        if 0 < value.ndim < len(entry.shape) and (head, unit) != (None, None):  # as that name is read
            value = np.expand_dims(value, -1 if head is None else -2)
        for own, heads in self._by_stage(who, entry, edit.heads if head is None else (head,)):
            if own is not entry and (value.ndim > 1 or isinstance(edit, Apply)):
                raise ConfigError(f"{who}: that head is in {own.stage.name}; read and edit that stage")
            factors = self._factors(who, own, heads, units if unit is None else (unit,), edit.tokens)
            yield Change(edit, own, self._value(who, own, value, edit.tokens), factors, self._applied(who, edit))

    def _applied(self, who: str, edit: ValueEdit | Apply) -> AppliedModule | None:
        if not (isinstance(edit, Apply) and isinstance(module := edit.function, Module)):
            return None
        earlier = sum(each.name.partition("#")[0] == edit.stage for each in self.modules)
        applied = AppliedModule.of(edit, module, self.catalog, earlier)
        mask = self.masks[applied.place.entry.stage.source]
        if mask is not None and not mask.all() and not accepts_keyword(module, "padding_mask") and applied.mixes_tokens:
            raise ConfigError(
                f"{who}: {type(module).__name__} depends on a token's place or neighbours, so it must take "
                "padding_mask to run on prompts of different lengths"
            )
        return applied

    def _by_stage(self, who: str, entry: Entry, heads: Any) -> list[tuple[Entry, Any]]:
        """The chosen heads, which may run on into the block's next attention layer."""
        if not heads:
            return [(entry, heads)]
        found = defaultdict[str, list[int]](list)
        for own, index in (self.catalog.head_of(who, entry, head) for head in heads):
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
        named_once(who, "head", head, edit.heads)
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


def _chosen(who: str, noun: str, indices: Any, count: int, whose: str = "the stage") -> Flags:
    flags = np.full(count, indices is None)
    flags[[check_index(who, noun, index, count, whose) for index in indices or ()]] = True
    return flags
