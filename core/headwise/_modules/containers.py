"""Modules that hold a row of other modules, named "0", "1" and so on."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from headwise._devices import Device
from headwise._errors import ConfigError, DeviceError, DTypeError
from headwise._lrp import RULES
from headwise._modules.layer import AttentionLayer
from headwise._modules.module import Module
from headwise._tape import Tape, Value
from headwise.backend import Array

_M = TypeVar("_M", bound=Module)


class ModuleList(Module, Generic[_M]):
    """Holds modules for an owner that calls them itself."""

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

    def forward(self, x: Array, *, padding_mask: Array | None = None) -> Array:
        """`padding_mask` goes to each attention layer inside."""
        return self._forward(x, padding_mask=padding_mask)

    def _wire(self, tape: Tape, x: Value, *, padding_mask: Any = None) -> Value:
        for name, module in self._children():
            takes_it = padding_mask is not None and isinstance(module, AttentionLayer | Sequential)
            x = tape.run(name, module, x, **({"padding_mask": padding_mask} if takes_it else {}))
        return x
