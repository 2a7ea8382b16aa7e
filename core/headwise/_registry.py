"""Finds plugins, one at a time, so that a broken one costs only itself."""

import re
import threading
from collections import deque
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from headwise._errors import ConfigError
from headwise.plugins import CONTRACT_VERSION, BackendInfo, _Hooks

RESERVED_NAMES = ("reference", "cpu", "cuda", "hip", "rocm", "auto")
_HOOKS = tuple(name for name in vars(_Hooks) if name.startswith("headwise_"))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class _NoHooksError(ConfigError):
    """A plugin has none of our hooks, or not yet."""


class Registry:
    """Attributes:
    backends: the usable backends, by name.
    problems: why a backend or entry point of this name is not usable.
    """

    def __init__(self) -> None:
        self.backends: dict[str, BackendInfo] = {}
        self.problems: dict[str, str] = {}
        self._claims: dict[str, list[tuple[BackendInfo, str]]] = {}
        self._sources: dict[int, tuple[str, str]] = {}  # by the plugin's id: its short name, and where it came from
        self._waiting: deque[EntryPoint] = deque()
        self._hookless: list[tuple[EntryPoint, object, int]] = []  # each with how many names it had
        self._manager = pluggy.PluginManager("headwise")
        self._manager.add_hookspecs(_Hooks)

    def load_entry_points(self) -> None:
        self._waiting += entry_points(group="headwise")
        self.catch_up()

    def catch_up(self) -> None:
        """Load what is waiting. A plugin may call into headwise while it is imported, and then finds all the others."""
        for entry, plugin, known in list(self._hookless):
            if len(dir(plugin)) != known:  # its own import had led here, before it defined its hooks
                self._hookless.remove((entry, plugin, known))
                self.problems.pop(entry.name.lower(), None)
                self._waiting.append(entry)
        while self._waiting:
            entry, plugin = self._waiting.popleft(), None
            provider = f"{entry.dist.name} ({entry.value})" if entry.dist else entry.value
            try:
                plugin = entry.load()
                self.add(plugin, provider, entry.name)
            except (Exception, SystemExit) as error:
                self._report(entry.name, f"the plugin {provider} failed to load: {describe(error)}")
                if isinstance(error, _NoHooksError):
                    self._hookless.append((entry, plugin, len(dir(plugin))))

    def add(self, plugin: object, provider: str, name: str | None = None) -> None:
        if self._manager.is_registered(plugin):
            return
        key = f"{provider}#{id(plugin)}"
        try:
            self._manager.register(plugin, name=key)
            if not any(self._implementations(hook, plugin) for hook in _HOOKS):
                raise _NoHooksError(
                    f"a plugin needs a function that is marked with @hookimpl and named one of {', '.join(_HOOKS)}"
                )
            infos = self._call("headwise_backends", plugin, BackendInfo)
        except BaseException:
            self._manager.unregister(name=key)
            raise
        self._sources[id(plugin)] = (name or provider, provider)
        for info in infos:
            self._add_backend(info, provider)

    def collect(self, hook: str, kind: type = object) -> list[Any]:
        """Everything that the plugins return from `hook`, in the order in which they were registered.

        A plugin whose hook raises, or returns anything but instances of `kind`, is left out and reported.
        """
        found = []
        for _, plugin in self._manager.list_name_plugin():
            try:
                found += self._call(hook, plugin, kind)
            except (Exception, SystemExit) as error:
                name, provider = self._sources[id(plugin)]
                self._report(name, f"the hook {hook} of the plugin {provider} failed: {describe(error)}")
        return found

    def _implementations(self, hook: str, plugin: object) -> list[pluggy.HookImpl]:
        return [each for each in getattr(self._manager.hook, hook).get_hookimpls() if each.plugin is plugin]

    def _call(self, hook: str, plugin: object, kind: type) -> list[Any]:
        results: list[Any] = [each.function() or () for each in self._implementations(hook, plugin)]
        items = [item for result in results for item in result]
        if wrong := [item for item in items if not isinstance(item, kind)]:
            raise ConfigError(f"{hook} must return a list of {kind.__name__}, got {wrong[0]!r} in it")
        return items

    def _add_backend(self, info: BackendInfo, provider: str) -> None:
        name = str(info.name).lower()
        if name in RESERVED_NAMES or not re.fullmatch(r"[^:\s]+", name):
            reason = f"a backend's name must be one word with no colon, and none of {', '.join(RESERVED_NAMES)}"
            self._report(f"{name} from {provider}", reason)
        elif info.contract not in range(1, CONTRACT_VERSION + 1):
            self._report(
                name,
                f"{provider} was written for backend contract version {info.contract!r}, and this headwise supports "
                f"versions up to {CONTRACT_VERSION}; upgrade headwise or install a matching plugin",
            )
        elif all(info != other for other, _ in self._claims.setdefault(name, [])):
            self._claims[name].append((info, provider))
            self.backends[name] = info
            if len(claims := self._claims[name]) > 1:
                del self.backends[name]
                self.problems[name] = f"{' and '.join(by for _, by in claims)} each claim this name; keep only one"

    def _report(self, name: str, problem: str) -> None:
        earlier = self.problems.get(name.lower(), "")
        if problem not in earlier:
            self.problems[name.lower()] = f"{earlier}; {problem}" if earlier else problem


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()  # set first: a plugin may call back into headwise while it is imported
            _registry.load_entry_points()
        _registry.catch_up()
        return _registry


def collect(hook: str, kind: type = object) -> tuple[list[Any], list[str]]:
    """What the plugins return from `hook`, and what is wrong with each plugin that could not be asked."""
    found = registry().collect(hook, kind)
    return found, list(registry().problems.values())


def register_plugin(plugin: object) -> None:
    """Add a plugin that has no entry point: a module or object with hook implementations."""
    with _lock:
        registry().add(plugin, getattr(plugin, "__name__", type(plugin).__name__))
