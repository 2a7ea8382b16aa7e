"""From a device's name, or an array, to its backend."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import TypeAlias

import numpy as np

from headwise._errors import BackendUnavailableError, ConfigError, HeadwiseError
from headwise._install import install_command
from headwise._registry import RESERVED_NAMES, describe, registry
from headwise.backend import Backend, ReferenceBackend

Device: TypeAlias = str | Backend | None

_BUNDLED = ("numpy", "torch", "cupy")
_GPU_KINDS = {"cuda": "cuda", "hip": "hip", "rocm": "hip"}
_CPU_BY_SPEED = ("numpy", "torch")  # as measured in docs/reference/performance.md
_REFERENCE = ReferenceBackend()
_created: dict[tuple[str, str], Backend] = {}


@dataclass(frozen=True)
class DeviceRecord:
    """One row of `devices()`. `reason` says why a device is not available, and is None for one that is."""

    name: str
    available: bool
    reason: str | None = None
    version: str | None = None
    dtypes: tuple[str, ...] = ()


def devices() -> list[DeviceRecord]:
    """Every backend that is installed or ships with headwise, and whether it can run here."""
    plugins = registry()
    records = [DeviceRecord("reference", True, None, version("headwise"), _REFERENCE.dtypes)]
    for name in dict.fromkeys([*_BUNDLED, *plugins.backends, *plugins.problems]):
        plugin_version = plugins.backends[name].version if name in plugins.backends else None
        try:
            records.append(DeviceRecord(name, True, None, plugin_version, _create(name, "").dtypes))
        except _UnavailableError as error:
            records.append(DeviceRecord(name, False, str(error), plugin_version))
        if name in plugins.backends and name in plugins.problems:  # another plugin's problem, or another hook's
            records.append(DeviceRecord(f"{name} (plugin)", False, plugins.problems[name]))
    return records


def get_backend(device: Device = None) -> Backend:
    """The backend for `device`, or else for HEADWISE_DEVICE, or else for "cpu"."""
    if isinstance(device, Backend):
        return device
    if device is not None and not isinstance(device, str):
        raise ConfigError(f"device must be a name, such as 'numpy' or 'torch:cuda', or a Backend, got {device!r}")
    asked = os.environ.get("HEADWISE_DEVICE", "").strip() or "cpu" if device is None else device
    name, _, option = (part.strip() for part in asked.lower().partition(":"))
    try:
        return _resolve(name, option)
    except _UnavailableError as error:
        source = " (from HEADWISE_DEVICE)" if device is None and asked != "cpu" else ""
        raise BackendUnavailableError(f"device {asked!r}{source} cannot be used: {error}") from error.__cause__


def backend_of(array: object) -> Backend | None:
    """The backend that holds `array`, or None for host data that is not an array of any."""
    if isinstance(array, np.ndarray):
        chosen = get_backend()
        return chosen if chosen.owns(array) else get_backend("cpu")
    if not hasattr(array, "shape") or isinstance(array, np.generic):
        return None
    for name, info in list(registry().backends.items()):
        option = None
        with suppress(Exception):  # one plugin's fault must not hide the arrays of the others
            option = None if info.locate is None else info.locate(array)
        if option is not None:
            return get_backend(f"{name}:{option}")
    for name, info in list(registry().backends.items()):
        with suppress(_UnavailableError):
            if info.locate is None and (backend := _create(name, "")).owns(array):
                return backend
    return None


class _UnavailableError(Exception):
    """Carries the reason alone; `get_backend` adds what was asked for."""


def _resolve(name: str, option: str) -> Backend:
    if name in _GPU_KINDS:
        if option and not option.isdecimal():
            raise _UnavailableError(f"a GPU's index must be a whole number, got {option!r}")
        return _best_gpu(_GPU_KINDS[name], int(option or 0))
    if name not in RESERVED_NAMES:
        return _create(name, option)
    if option:
        raise _UnavailableError(f"{name!r} takes nothing after a colon")
    if name == "auto":
        return _fastest()
    if name == "cpu" and ("numpy" in registry().backends or "numpy" in registry().problems):
        return _create("numpy", "")
    return _REFERENCE


def _create(name: str, option: str) -> Backend:
    plugins = registry()
    if name not in plugins.backends:
        if name in plugins.problems:
            raise _UnavailableError(plugins.problems[name])
        if name in _BUNDLED:
            raise _UnavailableError(f"its plugin is not installed{_install_hint(name)}")
        known = ", ".join(dict.fromkeys([*_BUNDLED, *plugins.backends, *RESERVED_NAMES]))
        broken = [each for each in plugins.problems if each not in plugins.backends]
        hint = f"; `headwise devices` says what is wrong with {', '.join(broken)}" if broken else ""
        raise _UnavailableError(f"the name is unknown; expected one of {known}{hint}")
    if (name, option) not in _created:
        try:
            backend = plugins.backends[name].create(option)
        except (Exception, SystemExit) as error:
            hint = _install_hint(name) if isinstance(error, ImportError) and name in _BUNDLED else ""
            raise _UnavailableError(_reason(error) + hint) from error
        _check_created(name, backend)
        same = (each for (owner, _), each in list(_created.items()) if owner == name and each.name == backend.name)
        _created[name, option] = next(same, backend)  # two spellings of a device give one backend
    return _created[name, option]


def _check_created(name: str, backend: object) -> None:
    kind = type(backend).__name__
    if not isinstance(backend, Backend):
        got = f"the class {backend.__name__}" if isinstance(backend, type) else f"a {kind}"
        raise _UnavailableError(f"its plugin must create an instance of headwise.backend.Backend, got {got}")
    if missing := [attribute for attribute in ("name", "xp") if not hasattr(backend, attribute)]:
        raise _UnavailableError(f"{kind} must set the attribute {missing[0]!r}")
    if str(backend.name).lower().partition(":")[0] != name:  # or `device=module.device` would lead elsewhere
        raise _UnavailableError(f"{kind}.name must be {name!r} or start with '{name}:', got {backend.name!r}")


def _best_gpu(kind: str, index: int) -> Backend:
    reasons = []
    for name, info in sorted(registry().backends.items(), key=lambda item: -item[1].gpu_rank):
        if info.find_gpu is not None:
            try:
                return _create(name, info.find_gpu(kind, index))
            except Exception as error:
                reasons.append(f"{name}: {_reason(error)}")
    missing = [name for name in ("torch", "cupy") if name not in registry().backends]
    for name in missing:
        reasons.append(f"{name}: {registry().problems.get(name) or 'not installed' + _install_hint(name)}")
    raise _UnavailableError(f"no backend has {kind} GPU {index} ({' | '.join(reasons)})")


def _fastest() -> Backend:
    for kind in ("cuda", "hip"):
        with suppress(_UnavailableError):
            return _best_gpu(kind, 0)
    for name in _CPU_BY_SPEED:
        with suppress(_UnavailableError):
            return _create(name, "")
    return _REFERENCE


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, HeadwiseError | _UnavailableError) else describe(error)


def _install_hint(name: str) -> str:
    return f"; install it with: {install_command(f'backends/{name}')}"
