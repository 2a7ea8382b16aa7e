"""The stages of a network that can be read and edited, and their layout as a caller sees it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from headwise import ConfigError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Op, Role, Tape, Value
from headwise.passes import Observer, Stage

LOGITS = "logits"
WEIGHT_AXES = ("batch", "heads", "queries", "keys")
_OPERANDS = (Role.QUERIES, Role.KEYS, Role.VALUES)


@dataclass(frozen=True)
class Entry:
    """Attributes:
    stage: with the axes that it is read in.
    shape: as it was read in a trial run of one row.
    heads: how many it has, on an axis of their own or side by side on the last.
    keys_source: for softmax attention, the input whose tokens are its keys.
    """

    stage: Stage
    shape: tuple[int, ...]
    heads: int | None = None
    keys_source: int | None = None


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
                self.entries[weights.name] = Entry(weights, (*op.call.q.shape[:3], op.call.k.shape[2]))
            self._count_heads(op, inputs)
        self.entries[stage.name] = Entry(shown, tuple(shape), heads, keys_source)
        return output

    def named(self, name: str) -> Entry:
        if name not in self.entries and "*" in name:
            raise ConfigError(f"an edit takes one stage, not the pattern {name!r:.80}; give a list of edits")
        if name not in self.entries:
            raise self._unknown(name)
        return self.entries[name]

    def matching(self, patterns: str | Iterable[str]) -> list[str]:
        """The names that any of the glob patterns match, in the order of the run."""
        found = set[str]()
        for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
            if not isinstance(pattern, str):
                raise ConfigError(f"read takes names of stages or glob patterns, got {pattern!r:.80}")
            if not (names := [name for name in self.entries if fnmatchcase(name, pattern)]):
                raise self._unknown(pattern)
            found.update(names)
        return [name for name in self.entries if name in found]

    def attention(self, layer: int | str) -> Entry:
        """The stage of softmax attention that has this name, or is the first in this layer."""
        if isinstance(layer, str):
            found = [self.named(layer)]
        else:
            count = 1 + max(entry.stage.layer or 0 for entry in self.entries.values())
            if not -count <= layer < count:
                raise ConfigError(f"Hide names layer {layer}, but the model's layers are 0 to {count - 1}")
            found = [entry for entry in self.entries.values() if entry.stage.layer == layer % count]
        for entry in found:
            if entry.keys_source is not None:
                return entry
        raise ConfigError(f"Hide needs softmax attention, and layer {layer!r} has none; Set can change its keys")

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


def as_run(backend: Backend, stage: Stage, x: Array, shape: Sequence[int]) -> Array:
    """The inverse of `as_read`, for a stage of this shape."""
    if _heads_first(stage.axes):
        return as_read(backend, stage, x, 0)
    return backend.xp.reshape(x, tuple(shape))
