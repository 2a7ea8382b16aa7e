"""The hooks through which a distribution adds backends, model families and commands.

A plugin is a module, named in the entry-point group `headwise`, whose functions are marked with `hookimpl`. It must
import quickly and without its heavy library: import that inside `BackendInfo.create`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import click

    from headwise.backend import Backend

__all__ = ["CONTRACT_VERSION", "BackendInfo", "DiffModel", "DiffPeer", "hookimpl"]

CONTRACT_VERSION = 1
"""The newest version of the backend contract. Every earlier one stays supported."""

hookimpl = pluggy.HookimplMarker("headwise")
_hookspec = pluggy.HookspecMarker("headwise")


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What headwise knows of a backend before it loads it.

    Attributes:
        name: what `device=` calls it, up to the first colon.
        create: makes the backend from what follows the first colon ("" if nothing does). It raises if it cannot run.
        contract: the contract version that the backend was written against. Write the number itself.
        version: the plugin's own version.
        locate: given any object, what `create` takes to reach its device, or None if it is not this library's array.
            Without it, the backend is loaded and asked.
        find_gpu: given "cuda" or "hip" and an index, what `create` takes to reach that GPU. It raises if there is none.
        gpu_rank: among backends that have a GPU, the highest is taken.
    """

    name: str
    create: Callable[[str], Backend]
    contract: int
    version: str = ""
    locate: Callable[[object], str | None] | None = None
    find_gpu: Callable[[str, int], str] | None = None
    gpu_rank: int = 0


@dataclass(frozen=True, kw_only=True)
class DiffModel:
    """How a diff reads the logits of a model, on one input, to report the outcome.

    Attributes:
        options: the keywords with which the module gives its logits at every position, as (1, ..., classes).
        tokens: the text at each position, if there are several.
        noun, name_of: what a class is, such as "token", and the name of each.
        independent: whether each logit has a sigmoid of its own.
        source: whatever this plugin's peers need in order to run the same model on the same input.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    tokens: Sequence[str] = ()
    noun: str = "label"
    name_of: Callable[[int], str] = str
    independent: bool = False
    source: Any = None


@dataclass(frozen=True, kw_only=True)
class DiffPeer:
    """Another library as a side of a diff. It has only a forward pass, and only of models.

    Attributes:
        run: gives NumPy arrays: the outputs of those stages that it has too, by our names and in our shapes, and the
            logits at every position.
        subject: the model to compare it with if the caller names none.
    """

    name: str
    dtype: str
    run: Callable[[DiffModel], tuple[Mapping[str, Any], Any]]
    subject: Any = None

    @property
    def label(self) -> str:
        return f"{self.name}:{self.dtype}"


class _Hooks:
    @_hookspec
    def headwise_backends(self) -> Iterable[BackendInfo]:
        """The backends that this plugin brings."""
        raise NotImplementedError

    @_hookspec
    def headwise_commands(self) -> Iterable[click.Command]:
        """The commands that this plugin adds to `headwise`."""
        raise NotImplementedError

    @_hookspec
    def headwise_model_families(self) -> Iterable[Any]:
        """The `headwise_models.Family` records that this plugin brings."""
        raise NotImplementedError

    @_hookspec
    def headwise_model_engines(self) -> Iterable[Any]:
        """The `headwise_models.engine.EngineInfo` records that this plugin brings."""
        raise NotImplementedError

    @_hookspec
    def headwise_diff_adapters(self) -> Iterable[Callable[[Any, Any], tuple[Any, ...] | None]]:
        """Functions through which `headwise.diff` runs what is not a module.

        Each takes the subject and its input, and returns a module with its input array, or None if it does not know
        the subject. A module that has `new_cache()` is also run with `cache=`. If its output is logits, a `DiffModel`
        may follow as a third item.
        """
        raise NotImplementedError

    @_hookspec
    def headwise_diff_peers(self) -> Iterable[Callable[[Any], DiffPeer | None]]:
        """Functions that take a side of a diff which is no device, and return a `DiffPeer` if they know it."""
        raise NotImplementedError
