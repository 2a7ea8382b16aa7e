"""The changes that a caller can ask for in a run. They are plain data, and no model is changed by one."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from headwise import ConfigError, Module, to_numpy
from headwise.backend import Array

Indices: TypeAlias = int | Iterable[int] | None


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    def __post_init__(self) -> None:
        kind, given = type(self).__name__, vars(self)
        if not isinstance(stage := given.get("stage", ""), str):
            raise ConfigError(f"{kind} takes the name of a stage, such as 'layers.0.output'; got {stage!r:.80}")
        for name in ("keys", "queries", "heads", "tokens", "units"):
            if (value := given.get(name)) is not None:
                plain = value.tolist() if hasattr(value, "tolist") else value
                indices = tuple(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else (plain,)
                if any(isinstance(index, bool) or not isinstance(index, Integral) for index in indices):
                    raise ConfigError(f"{kind}: {name} must be an index or a list of them, got {value!r:.80}")
                object.__setattr__(self, name, tuple(map(int, indices)))

    def __repr__(self) -> str:
        """The call that made it, in short. An explanation names its edits so."""
        given = [(member, getattr(self, member.name)) for member in fields(self)]
        shown = (f"{m.name}=" * bool(m.kw_only) + _in_short(x) for m, x in given if x is not None or not m.kw_only)
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class ValueEdit(Edit):
    stage: str
    value: Any
    _: KW_ONLY
    heads: Indices = None
    tokens: Indices = None
    units: Indices = None

    def __post_init__(self) -> None:
        super().__post_init__()
        value = np.asarray(self.value) if isinstance(self.value, str | None) else to_numpy(self.value)
        if not np.can_cast(value.dtype, np.float64, "same_kind") or not np.isfinite(value).all():
            kind = type(self).__name__
            raise ConfigError(f"{kind}({self.stage!r}): value must be finite numbers, got {self.value!r:.80}")
        object.__setattr__(self, "value", value.astype(np.float32 if value.dtype == np.float32 else np.float64))


class Set(ValueEdit):
    """Replace a part of a stage. Nothing travels back through that part.

    Args:
        stage: a name from `model.stages()`, or a circuit's name for a head, an MLP or a neuron.
        value: a number, or an array that broadcasts to the stage as `run` reads it. The chosen part is taken from it.
        heads, tokens, units: indices, or None for all. `tokens` counts each prompt's own, and `units` the last axis.
    """


class Add(ValueEdit):
    """Add to a part of a stage. It takes the arguments of `Set`."""


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Edit):
    """Replace a part of a stage with that part of `function(stage)`.

    Args:
        function: takes the stage as `run` reads it, or (N, L, 1) for a neuron's name, and keeps its shape. A headwise
            module takes part in the reverse passes, and its stages are named under `stage`. One with an `input_stage`
            is also given that earlier stage, as `memory`. A plain function of the device's arrays serves forward passes
            only. Like a hook, it sees pads, a large batch in pieces, and in generation only the new tokens.
    """

    stage: str
    function: Module | Callable[[Array], Array]
    _: KW_ONLY
    heads: Indices = None
    tokens: Indices = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function) or isinstance(self.function, type):
            raise ConfigError(f"Apply({self.stage!r}) takes a headwise module or a function, got {self.function!r:.80}")


@dataclass(frozen=True, eq=False, repr=False)
class Hide(Edit):
    """Keep `queries` from seeing `keys` in these `heads`. The weights of the other keys then add up to 1.

    Args:
        layer: its index, or the name of a stage of heads, or a circuit's name for one head.
        keys, queries: indices among each prompt's own tokens. None is all of them.
    """

    layer: int | str
    keys: Indices
    _: KW_ONLY
    queries: Indices = None
    heads: Indices = None

    def __post_init__(self) -> None:
        if isinstance(self.layer, bool) or not isinstance(self.layer, Integral | str):
            raise ConfigError(f"Hide takes the index of one layer, got {self.layer!r:.80}")
        super().__post_init__()


Edits: TypeAlias = Edit | Iterable[Edit] | None


def as_edit_list(edits: Edits) -> list[Edit]:
    given = [] if edits is None else list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Set | Add | Apply | Hide) for edit in given):
        raise ConfigError(f"edit must be a Set, an Add, an Apply, a Hide or a list of them, got {edits!r:.200}")
    return given


def _in_short(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<array of shape {value.shape}>" if value.ndim else f"{value:g}"
    if isinstance(value, tuple):
        return str(list(value)) if len(value) <= 8 else f"{str(list(value[:6]))[:-1]}, ... {len(value)} in all]"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
