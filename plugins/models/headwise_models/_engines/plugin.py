"""How a plugin offers an engine to `load`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The arguments of `load`.

    Attributes:
        tasks: those that the caller's `expect` allows.
        options: any further keywords, which are the engine's own.
    """

    model: object
    device: Any
    dtype: str | None
    revision: str | None
    tokenizer: object
    base: object
    tasks: Collection[str]
    options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """Plugins return these from the hook `headwise_model_engines`.

    Attributes:
        load: makes a `Pipeline`, or raises `UnsupportedModelError` with the reason. It imports the heavy library.
    """

    name: str
    load: Callable[[LoadRequest], Any]
