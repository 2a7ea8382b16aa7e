"""The hooks through which a distribution adds backends, model families and commands.

A plugin is a module, named in the entry-point group `headwise`, whose functions are marked with `hookimpl`. It must
import quickly and without its heavy library: import that inside `BackendInfo.create`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import click

    from headwise.backend import Backend

__all__ = ["CONTRACT_VERSION", "BackendInfo", "hookimpl"]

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
    def headwise_diff_adapters(self) -> Iterable[Callable[[Any, Any], tuple[Any, Any] | None]]:
        """Functions through which `headwise.diff` runs what is not a module.

        Each takes the subject and its input, and returns a module with its input array, or None if it does not know
        the subject. A module that has `new_cache()` is also run with `cache=`.
        """
        raise NotImplementedError
