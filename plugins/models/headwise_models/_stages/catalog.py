"""The stages of a network that can be read and edited, and their layout as a caller sees it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from headwise import ConfigError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, NormOp, Observer, Op, Role, Stage, Tape, Value, permute, reshape
from headwise_models._errors import PromptError

LOGITS = "logits"
WEIGHT_AXES = ("batch", "heads", "queries", "keys")
_OPERANDS = (Role.QUERIES, Role.KEYS, Role.VALUES)
_CIRCUIT_NAME = re.compile(r"(?P<kind>[am])(?P<layer>\d{1,9})(?:\.(?P<part>[hn])(?P<index>\d{1,9}))?")
_BRANCHES = {"a": ("attention", Role.ATTENTION_OUTPUT), "m": ("mlp", Role.MLP_OUTPUT)}


@dataclass(frozen=True)
class Entry:
    """Attributes:
    stage: with the axes that it is read in.
    shape: as it was read in a trial run of one row.
    heads: how many it has, on an axis of their own or side by side on the last.
    keys_source: for softmax attention, the input whose tokens are its keys.
    norm: for a norm, its `eps`, and whether it subtracts the mean.
    """

    stage: Stage
    shape: tuple[int, ...]
    heads: int | None = None
    keys_source: int | None = None
    norm: tuple[float, bool] | None = None

    @property
    def token_axes(self) -> dict[int, int]:
        """From each axis that runs over tokens, to the source that they are of."""
        sources = {"tokens": self.stage.source, "queries": self.stage.source, "keys": self.keys_source or 0}
        return {axis: sources[name] for axis, name in enumerate(self.stage.axes) if name in sources}


class Catalog(Observer):
    """Filled by watching a trial run. It leaves out the inside of a routed expert, whose rows depend on the prompt."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._operands: dict[Role, str] = {}

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if not stage.axes or stage.name in self.entries:
            return output
        shown, shape = stage._replace(axes=read_axes(stage.axes)), as_read(tape.backend, stage, output.data, 1).shape
        heads, keys_source = shape[shown.axes.index("heads")] if "heads" in shown.axes else None, None
        if stage.role in _OPERANDS:
            self._operands[stage.role] = stage.name
        elif stage.role is Role.HEADS:
            if isinstance(op, AttentionOp):
                keys = self._operands.get(Role.KEYS)
                keys_source = stage.source if keys is None else self.entries[keys].stage.source
                weights = stage._replace(name=weights_name(stage), role=Role.OTHER, axes=WEIGHT_AXES)
                self.entries[weights.name] = Entry(
                    weights, (*op.call.q.shape[:3], op.call.k.shape[2]), None, keys_source
                )
            self._count_heads(op, inputs)
        norm = (op.eps, op.center) if isinstance(op, NormOp) else None
        self.entries[stage.name] = Entry(shown, tuple(shape), heads, keys_source, norm)
        return output

    def resolve(self, name: str) -> tuple[Entry, int | None, int | None]:
        """The stage that a name means. A circuit's name, such as "a9.h6" or "m3.n120", gives a head or a unit too."""
        if name in self.entries:
            return self.entries[name], None, None
        if "*" in name:
            raise ConfigError(f"one stage is wanted here, not the pattern {name!r:.80}")
        if name == "input" and (inputs := self.having(Role.POSITIONS) or self.having(Role.EMBEDDING)):
            return inputs[0], None, None
        if found := _CIRCUIT_NAME.fullmatch(name):
            kind, layer, index = found["kind"] + (found["part"] or ""), int(found["layer"]), int(found["index"] or 0)
            if kind == "ah" and (heads := self.heads_of(layer)):
                return *heads[check_index(name, "head", index, len(heads), "the layer")], None
            if kind == "mn" and (units := self.having(Role.MLP_UNITS, layer)):
                return units[0], None, check_index(name, "unit", index, units[0].shape[-1])
            if kind in _BRANCHES and (outputs := self.having(_BRANCHES[kind][1], layer)):
                # What the branch adds to the stream, which in some models is after one more norm.
                return self.entries.get(f"layers.{layer}.{_BRANCHES[kind][0]}_output_norm", outputs[0]), None, None
        raise self._unknown(name)

    def unit_count(self, name: str) -> int:
        """How many units a read has for each token, with heads side by side. Weights and one neuron have none."""
        entry, head, unit = self.resolve(name)
        if "keys" in entry.stage.axes or unit is not None:
            return 0
        return entry.shape[-1] * (entry.shape[-2] if head is None and "heads" in entry.stage.axes else 1)

    def having(self, role: Role, layer: int | None = None) -> list[Entry]:
        return [e for e in self.entries.values() if e.stage.role is role and layer in (None, e.stage.layer)]

    def heads_of(self, layer: int | None) -> list[tuple[Entry, int]]:
        """A block's heads as an explanation numbers them: those of each of its attention layers in turn."""
        return [(entry, head) for entry in self.having(Role.HEADS, layer) for head in range(entry.heads or 0)]

    def head_of(self, who: str, entry: Entry, head: int) -> tuple[Entry, int]:
        """An index past a stage's own heads counts through the block's, as `top_heads` does."""
        if entry.heads is None:
            raise ConfigError(f"{who}: this stage has no heads; its axes are {entry.stage.axes}")
        block = self.heads_of(entry.stage.layer) if entry.stage.role is Role.HEADS else []
        if head < entry.heads or len(block) <= entry.heads:
            return entry, check_index(who, "head", head, entry.heads)
        return block[check_index(who, "head", head, len(block), "the layer")]

    def is_before_positions(self, entry: Entry) -> bool:
        later = (each for each in self.having(Role.POSITIONS) if self.comes_before(entry, each))
        return any(each.stage.source == entry.stage.source for each in later)

    def comes_before(self, first: Entry, second: Entry) -> bool:
        names = list(self.entries)
        return names.index(first.stage.name) < names.index(second.stage.name)

    def matching(self, patterns: str | Iterable[str]) -> list[str]:
        """The names that any of the glob patterns match, in the order of the run, and then any circuit's names."""
        found, others = set[str](), dict[str, None]()
        for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
            if not isinstance(pattern, str):
                raise ConfigError(f"read takes names of stages or glob patterns, got {pattern!r:.80}")
            if not (names := [name for name in self.entries if fnmatchcase(name, pattern)]):
                if "*" in pattern:
                    raise self._unknown(pattern)
                self.resolve(pattern)
                others[pattern] = None
            found.update(names)
        return [*(name for name in self.entries if name in found), *others]

    def attention(self, layer: int | str) -> Entry:
        """The stage of softmax attention that has this name, or is the first in this layer."""
        if isinstance(layer, str):
            found = [self.resolve(layer)[0]]
        else:
            count = 1 + max(entry.stage.layer or 0 for entry in self.entries.values())
            if not -count <= layer < count:
                raise ConfigError(f"Hide names layer {layer}, but the model's layers are 0 to {count - 1}")
            found = [entry for entry in self.entries.values() if entry.stage.layer == layer % count]
        for entry in found:
            if entry.keys_source is not None and entry.stage.role is Role.HEADS:
                return entry
        raise ConfigError(f"Hide needs softmax attention, and layer {layer!r} shows none; Set can change its keys")

    def _count_heads(self, op: Op, inputs: Sequence[Value | None]) -> None:
        """The projections come before the heads are split, and a recurrent layer may repeat its keys."""
        for role, operand in zip(_OPERANDS, inputs, strict=False):
            if operand is not None and len(operand.shape) == 4 and (name := self._operands.pop(role, None)):
                entry = self.entries[name]
                heads = operand.shape[1] if isinstance(op, AttentionOp) else entry.shape[-1] // operand.shape[3]
                if entry.heads is None and heads and entry.shape[-1] % heads == 0:
                    self.entries[name] = replace(entry, heads=heads)

    def _unknown(self, name: str) -> ConfigError:
        near = ", ".join(get_close_matches(name[:200], self.entries, cutoff=0))
        return ConfigError(f"no stage matches {name[:200]!r}; the nearest names are {near}. stages() lists them all")


def check_index(who: str, noun: str, index: int, count: int, whose: str = "the stage") -> int:
    if not -count <= index < count:
        error = PromptError if noun == "token" else ConfigError
        raise error(f"{who}: there is no {noun} {index}; {whose} has {count}, numbered from 0")
    return index % count


def named_once(who: str, noun: str, in_name: int | None, given: object) -> None:
    if in_name is not None and given is not None:
        raise ConfigError(f"{who}: that name says which {noun} already")


def weights_name(heads: Stage) -> str:
    """The name of the softmax weights that lie behind a stage of heads."""
    return f"{heads.name.rpartition('.')[0]}.weights"


def read_axes(axes: Sequence[str]) -> tuple[str, ...]:
    if axes[0] == "all tokens" or tuple(axes[1:3]) == ("rows", "cols"):
        return ("batch", "tokens", axes[-1])
    return (axes[0], axes[2], "heads", *axes[3:]) if _heads_first(axes) else tuple(axes)


def _heads_first(axes: Sequence[str]) -> bool:
    return len(axes) > 3 and axes[1] == "heads"


def as_read(backend: Backend, stage: Stage, x: Array, rows: int) -> Array:
    """With tokens on axis 1. Those of a grid go row by row."""
    if _heads_first(stage.axes):
        return backend.xp.permute_dims(x, (0, 2, 1, *range(3, x.ndim)))
    return x if read_axes(stage.axes) == stage.axes else backend.xp.reshape(x, (rows, -1, x.shape[-1]))


def to_read_layout(tape: Tape, stage: Stage, x: Value, rows: int) -> Value:
    """`as_read`, on the tape."""
    if _heads_first(stage.axes):
        return permute(tape, x, 0, 2, 1, *range(3, len(x.shape)))
    axes = read_axes(stage.axes)
    return x if axes == stage.axes else reshape(tape, x, rows, -1, x.shape[-1], axes=axes)


def from_read_layout(tape: Tape, stage: Stage, x: Value, shape: Sequence[int]) -> Value:
    """The inverse, for a stage of this shape."""
    if _heads_first(stage.axes):
        return to_read_layout(tape, stage, x, 0)
    return x if x.shape == tuple(shape) else reshape(tape, x, *shape, axes=stage.axes)
