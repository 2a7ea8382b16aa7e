"""Saves a module as one safetensors file. docs/reference/modules.md describes the format."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from headwise._devices import get_backend
from headwise._errors import ConfigError, FormatError, HeadwiseError
from headwise._files import PathLike, read_tensors, write_tensors
from headwise.backend import Backend

_FORMAT, _VERSION = "headwise-module", 1
_NOT_CONFIG = ("seed", "init", "device", "dtype")
_CLASSES: dict[str, Any] = {}
_C = TypeVar("_C", bound=type)


def storable(kind: _C) -> _C:
    """Mark a class of module as one that a file may name. Nothing else is ever built from a file."""
    _CLASSES[kind.__name__] = kind
    return kind


def save(module: Any, path: PathLike) -> None:
    config = json.dumps(_Encoder().encode(module))
    rebuilt = _Decoder(get_backend("reference"), "float32").decode(json.loads(config))
    if _outline(rebuilt) != _outline(module):
        raise ConfigError(
            f"this {type(module).__name__} cannot be saved: its parts were replaced, changed or tied after it was "
            "built, so it would not load as it is; keep its state_dict() instead"
        )
    metadata = {
        "class": type(module).__name__,
        "config": config,
        "dtype": module.dtype,
        "frozen": json.dumps([name for name, p in module.named_parameters() if not p.requires_grad]),
        "training": json.dumps(module.is_training),
    }
    write_tensors(path, _FORMAT, _VERSION, module.state_dict(), metadata)


def load(path: PathLike, backend: Backend) -> Any:
    tensors, metadata = read_tensors(path, _FORMAT, _VERSION)
    try:
        saved = metadata["dtype"]
        module = _Decoder(backend, saved if saved in backend.dtypes else "float32").decode(
            json.loads(metadata["config"])
        )
        module.load_state_dict(tensors)
        for name in json.loads(metadata["frozen"]):
            module.set_requires_grad(False, name)
        module.set_training(json.loads(metadata["training"]))
    except (HeadwiseError, LookupError, TypeError, ValueError, AttributeError, MemoryError, RecursionError) as error:
        raise FormatError(f"{path} does not describe a module that can be built: {error}") from error
    return module


def _public_class(name: str) -> Any:
    if name not in _CLASSES:
        raise ConfigError(f"{name} is not one of headwise's own modules, so only its state_dict() can be kept")
    return _CLASSES[name]


def _outline(module: Any) -> list[object]:
    """What must be the same in a module and in what its config builds."""
    plain = (bool, int, float, str, dict, type(None))
    settings = [
        (name, type(part), {k: v for k, v in vars(part).items() if isinstance(v, plain) and not k.startswith("_")})
        for name, part in module.named_modules()
    ]
    return [*settings, *((name, tuple(p.stored.shape)) for name, p in module.named_parameters())]


class _Encoder:
    """Constructor arguments as JSON. A module is `{"class", "args", "kwargs"}`, or `{"same_as": n}` when met again."""

    def __init__(self) -> None:
        self._seen: dict[object, int] = {}

    def encode(self, value: Any) -> Any:
        if hasattr(value, "_arguments"):
            if value in self._seen:
                return {"same_as": self._seen[value]}
            args, kwargs = value._arguments
            node = {
                "class": _public_class(type(value).__name__).__name__,
                "args": [self.encode(item) for item in args],
                "kwargs": {key: self.encode(item) for key, item in kwargs.items() if key not in _NOT_CONFIG},
            }
            self._seen[value] = len(self._seen)
            return node
        if isinstance(value, Mapping):
            return {"mapping": {key: self.encode(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value


class _Decoder:
    def __init__(self, backend: Backend, dtype: str) -> None:
        self._place: dict[str, Any] = {"device": backend, "dtype": dtype}
        self._built: list[object] = []

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return tuple(self.decode(item) for item in node)
        if not isinstance(node, dict):
            return node
        if "mapping" in node:
            return {key: self.decode(item) for key, item in node["mapping"].items()}
        if "same_as" in node:
            return self._built[node["same_as"]]
        kind = _public_class(node["class"])
        args, kwargs = self.decode(node["args"]), self.decode({"mapping": node["kwargs"]})
        if "init" in inspect.signature(kind.__init__).parameters:
            kwargs["init"] = "zeros"
        self._built.append(kind(*args, **kwargs, **self._place))
        return self._built[-1]
