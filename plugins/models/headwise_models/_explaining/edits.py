"""The changes that a caller can ask for in a run. They are plain data, and no model is changed by one."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from headwise import ConfigError, to_numpy

Indices: TypeAlias = int | Iterable[int] | None


@dataclass(frozen=True, eq=False)
class Change:
    stage: str
    value: Any = field(repr=False)
    _: KW_ONLY
    heads: Indices = None
    tokens: Indices = None
    units: Indices = None

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if not isinstance(self.stage, str):
            raise ConfigError(f"{kind} takes the name of a stage, such as 'layers.0.output'; got {self.stage!r:.80}")
        value = np.asarray(self.value) if isinstance(self.value, str | None) else to_numpy(self.value)
        if not np.can_cast(value.dtype, np.float64, "same_kind") or not np.isfinite(value).all():
            raise ConfigError(f"{kind}({self.stage!r}): value must be finite numbers, got {self.value!r:.80}")
        object.__setattr__(self, "value", value.astype(np.float32 if value.dtype == np.float32 else np.float64))
        _check_indices(self, "heads", "tokens", "units")


class Set(Change):
    """Replace a part of a stage. Nothing travels back through that part.

    Args:
        stage: a name from `model.stages()`.
        value: a number, or an array that broadcasts to the stage as `run` reads it. The chosen part is taken from it.
        heads, tokens, units: indices, or None for all. `tokens` counts each prompt's own, and `units` the last axis.
    """


class Add(Change):
    """Add to a part of a stage. It takes the arguments of `Set`."""


@dataclass(frozen=True, eq=False)
class Hide:
    """Keep `queries` from seeing `keys` in these `heads`. The weights of the other keys then add up to 1.

    Args:
        layer: its index, or the name of a stage of heads where a layer has several.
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
        _check_indices(self, "keys", "queries", "heads")


Edit: TypeAlias = Set | Add | Hide
Edits: TypeAlias = Edit | Iterable[Edit] | None


def listed(edits: Edits) -> list[Edit]:
    given = [] if edits is None else list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Set | Add | Hide) for edit in given):
        raise ConfigError(f"edit must be a Set, an Add, a Hide or a list of them, got {edits!r:.200}")
    return given


def _check_indices(edit: object, *names: str) -> None:
    for name in names:
        if (given := getattr(edit, name)) is None:
            continue
        plain = given.tolist() if hasattr(given, "tolist") else given
        indices = tuple(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else (plain,)
        if any(isinstance(index, bool) or not isinstance(index, Integral) for index in indices):
            raise ConfigError(f"{type(edit).__name__}: {name} must be an index or a list of them, got {given!r:.80}")
        object.__setattr__(edit, name, tuple(map(int, indices)))
