"""Modules that hold a row of other modules, named "0", "1" and so on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from headwise._devices import Device
from headwise._errors import ConfigError, DeviceError, DTypeError
from headwise._lrp import RULES
from headwise._modules.cache import Cache, CacheGroup
from headwise._modules.layer import AttentionLayer, SequenceLayer
from headwise._modules.linear import Linear
from headwise._modules.module import Module, accepts_keyword
from headwise._modules.norms import LayerNorm, RMSNorm
from headwise._modules.padding import Padding
from headwise._modules.storage import storable
from headwise._ops.layout import keep_where
from headwise._tape import Keep, Tape
from headwise._value import Value
from headwise.backend import Array

_M = TypeVar("_M", bound=Module)


class ModuleList(Module, Generic[_M]):
    """Holds modules, named "0", "1" and so on, for an owner that runs them itself."""

    _rules = RULES

    def __init__(self, modules: Iterable[_M], *, device: Device = None, dtype: str = "float32") -> None:
        super().__init__(device=device, dtype=dtype)
        self._modules = list(modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[_M]:
        return iter(self._modules)

    def __getitem__(self, index: int) -> _M:
        return self._modules[index]

    def _children(self) -> Iterator[tuple[str, Module]]:
        return ((str(index), module) for index, module in enumerate(self._modules))


@storable
class Sequential(ModuleList[Module]):
    """Runs modules one after another. Its device and dtype are, by default, those of its modules with weights."""

    def __init__(self, *modules: Module, device: Device = None, dtype: str | None = None) -> None:
        if not modules or not all(isinstance(module, Module) for module in modules):
            raise ConfigError(f"Sequential takes one or more modules, as Sequential(a, b), got {modules!r}")
        weighted = [module for module in modules if module.parameters()]
        lead = (weighted or modules)[0]
        super().__init__(modules, device=lead.backend if device is None else device, dtype=dtype or lead.dtype)
        for module in weighted:
            kind = type(module).__name__
            if module.device != self.device:
                raise DeviceError(f"every module must be on device {self.device!r}, got a {kind} on {module.device!r}")
            if module.dtype != self.dtype:
                raise DTypeError(f"every module must have dtype {self.dtype}, got a {kind} in {module.dtype}")
        cached = [
            m for module in modules for _, m in module.named_modules() if isinstance(m, SequenceLayer) and m.use_cache
        ]
        if len(set(cached)) < len(cached):
            raise ConfigError(
                "a layer with use_cache=True has one cache, so it can take only one place in a Sequential"
            )

    def forward(self, x: Array, *, padding_mask: Array | None = None, cache: Cache | None = None) -> Array:
        """Pads enter as zeros, and `padding_mask` goes to each module whose `forward` takes it.

        With a `cache` from `new_cache()`, the call goes on from the tokens in it, and adds its own.
        """
        return self._forward(x, padding_mask=padding_mask, cache=cache)

    def new_cache(self) -> Cache:
        """One cache for all the attention layers in it, which must be causal."""
        caches = {name: cache for name, module in self._children() if (cache := _new_cache(name, module))}
        if not caches:
            raise ConfigError("this Sequential has no attention layer, so it needs no cache")
        return CacheGroup(self.backend, caches)

    def wire(self, tape: Tape, x: Value, *, padding_mask: Any = None, cache: Cache | None = None) -> Value:
        caches = {} if cache is None else self._checked_caches(cache)
        if (padding := Padding.of(tape.backend, padding_mask, *x.shape[:-1])) is not None:
            x = keep_where(tape, x, padding.kept)  # or a NaN there would reach the first weights' gradients
        for name, module in self._children():
            takes_it = padding_mask is not None and _takes_padding_mask(name, module)
            options = {"padding_mask": padding_mask} if takes_it else {}
            if name in caches:
                options["cache"] = caches[name]
            elif cache is not None and not cache.offset:
                _check_tokenwise(name, module, x)
            x = tape.run(name, module, x, **options)
        return x

    def _checked_caches(self, cache: object) -> Mapping[str, Cache]:
        attending = [name for name, module in self._children() if _attention_layers(module)]
        if (
            not isinstance(cache, CacheGroup)
            or not set(attending) <= cache.caches.keys() <= dict(self._children()).keys()
        ):
            raise ConfigError(f"cache must come from new_cache() of a Sequential like this one, got {cache!r}")
        return cache.caches


def _attention_layers(module: Module) -> list[Module]:
    return [part for _, part in module.named_modules() if isinstance(part, AttentionLayer)]


def _new_cache(name: str, module: Any) -> Cache | None:
    """A block that passes `cache` on to its one attention layer gets that layer's."""
    layers, where = _attention_layers(module), f"{type(module).__name__} (at {name})"
    if not layers and (isinstance(module, Sequential) or not hasattr(module, "new_cache")):
        return None
    owner = module if hasattr(module, "new_cache") or len(layers) > 1 else layers[0]
    if not hasattr(owner, "new_cache") or not accepts_keyword(module, "cache", unnamed=True):
        raise ConfigError(f"{where} mixes tokens, so it must take cache, and have new_cache() or one causal layer")
    try:
        cache: Cache = owner.new_cache()
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    return cache


def _check_tokenwise(name: str, module: Module, x: Value) -> None:
    """A module with no cache sees only the new tokens, so it must give a token the same output wherever it stands."""
    if type(module) in (Linear, LayerNorm, RMSNorm):
        return
    backend, tape = module.backend, Tape(module.backend, Keep.NOTHING)
    trial = backend.from_numpy(np.random.default_rng(0).normal(size=(1, 3, x.shape[-1])), backend.dtype_name(x.data))
    together, alone = (tape.run(name, module, Value(each)).data[:, -1, :] for each in (trial, trial[:, 2:, :]))
    xp, rounding = backend.xp, backend.xp.finfo(trial.dtype).eps ** 0.5
    if xp.max(xp.abs(together - alone)) > rounding * xp.max(xp.abs(together)):
        kind = type(module).__name__
        raise ConfigError(f"{kind} (at {name}) depends on a token's place or neighbours, and has no new_cache()")


def _takes_padding_mask(name: str, module: Module) -> bool:
    if accepts_keyword(module, "padding_mask"):
        return True
    attends = bool(_attention_layers(module))
    if attends and not accepts_keyword(module, "padding_mask", unnamed=True):
        raise ConfigError(f"{type(module).__name__} (at {name}) holds an attention layer, so it must take padding_mask")
    return attends
