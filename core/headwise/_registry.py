"""Finds plugins, one at a time, so that a broken one costs only itself."""

import threading
from importlib.metadata import entry_points
from typing import Any

import pluggy

from headwise._errors import ConfigError
from headwise.plugins import CONTRACT_VERSION, BackendInfo, _Hooks

RESERVED_NAMES = ("reference", "cpu", "cuda", "hip", "rocm", "auto")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Registry:
    """Attributes:
    backends: the usable backends, by name.
    problems: why a backend or entry point of this name is not usable.
    """

    def __init__(self) -> None:
        self.backends: dict[str, BackendInfo] = {}
        self.problems: dict[str, str] = {}
        self._providers: dict[str, str] = {}
        self._manager = pluggy.PluginManager("headwise")
        self._manager.add_hookspecs(_Hooks)

    def load_entry_points(self) -> None:
        for entry in entry_points(group="headwise"):
            provider = f"{entry.dist.name} ({entry.value})" if entry.dist else entry.value
            try:
                self.add(entry.load(), provider)
            except (Exception, SystemExit) as error:
                self.problems[entry.name.lower()] = f"the plugin {provider} failed to load: {describe(error)}"

    def add(self, plugin: object, provider: str) -> None:
        if self._manager.is_registered(plugin):
            return
        self._manager.register(plugin, name=f"{provider}#{id(plugin)}")
        try:
            infos = self._call("headwise_backends", plugin)
            if not all(isinstance(info, BackendInfo) for info in infos):
                raise ConfigError(f"headwise_backends must return BackendInfo records, got {infos!r}")
        except BaseException:
            self._manager.unregister(plugin)
            raise
        for info in infos:
            self._add_backend(info, provider)

    def collect(self, hook: str) -> list[Any]:
        """Everything that the plugins return from `hook`, in the order in which they were registered."""
        found = []
        for name, plugin in self._manager.list_name_plugin():
            try:
                found += self._call(hook, plugin)
            except Exception as error:
                self.problems[name.partition(" ")[0]] = f"its hook {hook} failed: {describe(error)}"
        return found

    def _call(self, hook: str, plugin: object) -> list[Any]:
        implementations = getattr(self._manager.hook, hook).get_hookimpls()
        return [item for each in implementations if each.plugin is plugin for item in each.function() or ()]

    def _add_backend(self, info: BackendInfo, provider: str) -> None:
        name = info.name.lower()
        if name in RESERVED_NAMES or ":" in name:
            self.problems[f"{name} from {provider}"] = f"the name {name!r} is reserved or holds a colon"
        elif info.contract not in range(1, CONTRACT_VERSION + 1):
            self.problems[name] = (
                f"{provider} was written for backend contract version {info.contract}, and this headwise supports "
                f"versions up to {CONTRACT_VERSION}; upgrade headwise or install a matching plugin"
            )
        elif name not in self._providers:
            self.backends[name], self._providers[name] = info, provider
        elif self.backends.get(name) != info:
            self.backends.pop(name, None)
            self.problems[name] = f"both {self._providers[name]} and {provider} claim this name; uninstall one"


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()  # set first: a plugin may call back into headwise while it is imported
            _registry.load_entry_points()
        return _registry


def register_plugin(plugin: object) -> None:
    """Add a plugin that has no entry point: a module or object with hook implementations."""
    with _lock:
        registry().add(plugin, getattr(plugin, "__name__", type(plugin).__name__))
