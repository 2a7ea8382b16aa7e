"""What a diff runs: a module with its input."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._diff.side import host_array
from headwise._errors import ConfigError, DTypeError
from headwise._lrp import LRPConfig
from headwise._modules.module import Module
from headwise._registry import registry
from headwise._tape import Tape
from headwise.plugins import DiffModel

# With the bias in it, a denominator is the stage's own output, of which the arriving relevance is a multiple.
STABLE_CONFIG = LRPConfig(bias_in_denominator=True)


@dataclass(frozen=True)
class Case:
    """`module` is never run or changed: each side gets a copy. `x` and the arrays among `options` are on the host."""

    name: str
    module: Module
    x: NDArray[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    config: LRPConfig = STABLE_CONFIG
    model: DiffModel | None = None

    def facts(self) -> dict[str, Any]:
        """What two recordings must agree on to be compared. Nothing here depends on the side."""
        backend = self.module.backend
        arrays = {name: value for name, value in self.options.items() if isinstance(value, np.ndarray)}
        facts = {
            "class": type(self.module).__name__,
            "input": _digest([self.x]),
            "weights": _digest(host_array(backend, p.data) for p in self.module.parameters()),
            "frozen parameters": [name for name, p in self.module.named_parameters() if not p.requires_grad],
            "options": {**self.options, **{name: _digest([array]) for name, array in arrays.items()}},
        }
        facts |= {f"config.{name}": value for name, value in self.config.to_dict().items()}
        for name, part in self.module.named_modules():
            facts |= {f"{name}.{key}".lstrip("."): value for key, value in _settings(part).items()}
        plain: dict[str, Any] = json.loads(json.dumps(facts, skipkeys=True, default=lambda value: type(value).__name__))
        return plain


def given_case(subject: object, x: object, options: Mapping[str, Any], config: LRPConfig) -> Case:
    """The case of a user's module and its array, or of a model and its text or image."""
    if x is None:
        raise ConfigError("x is missing: a module needs an array to run on, and a model its text or image")
    if isinstance(subject, Module):
        name, module, model = "module", subject, []
    else:
        adapted = (adapt(subject, x) for adapt in registry().collect("headwise_diff_adapters"))
        if (pair := next(filter(None, adapted), None)) is None:
            raise ConfigError(f"subject must be a headwise Module, a model or a model's name, got {subject!r}")
        name, (module, x, *model) = "model", pair
    host = host_array(module.backend, x)
    if host.dtype.kind not in "iuf":
        raise DTypeError(f"x must hold real numbers, got dtype {host.dtype}")
    options = {key: _on_host(module, value) for key, value in options.items() if value is not None}
    if "cache" in options:
        raise ConfigError("a diff makes its own caches, for the pass 'decode'; leave out the option 'cache'")
    if options:
        try:
            generic = type(module).forward is Module.forward  # which hands any option to `wire`
            inspect.signature(partial(module.wire, Tape(module.backend)) if generic else module.forward).bind(
                host, **options
            )
        except TypeError as error:
            raise ConfigError(f"the options do not fit the {name}'s forward pass: {error}") from None
    return Case(name, module, host, options, config, *model)


def _on_host(module: Module, value: object) -> object:
    return host_array(module.backend, value) if isinstance(value, list) or hasattr(value, "shape") else value


def _digest(arrays: Iterable[NDArray[Any]]) -> str:
    """Of shapes and float32 values, so that a float32 module and its float64 copy have the same."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array, "<f4").data)
    return f"sha256 {digest.hexdigest()[:16]}"


def _settings(module: Module) -> dict[str, Any]:
    public = {key: value for key, value in vars(module).items() if not key.startswith("_") and key != "use_cache"}
    return {key: value for key, value in public.items() if isinstance(value, int | float | str | tuple | dict | None)}
