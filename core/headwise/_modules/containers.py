"""Modules that hold a row of other modules, named "0", "1" and so on."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from headwise._devices import Device
from headwise._errors import ConfigError, DeviceError, DTypeError
from headwise._lrp import RULES
from headwise._modules.layer import AttentionLayer, SequenceLayer
from headwise._modules.module import Module, takes
from headwise._modules.padding import Padding
from headwise._modules.storage import storable
from headwise._ops.layout import keep_where
from headwise._tape import Tape, Value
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

    def forward(self, x: Array, *, padding_mask: Array | None = None) -> Array:
        """Pads enter as zeros, and `padding_mask` goes to each module whose `forward` takes it."""
        return self._forward(x, padding_mask=padding_mask)

    def wire(self, tape: Tape, x: Value, *, padding_mask: Any = None) -> Value:
        if (padding := Padding.of(tape.backend, padding_mask, *x.shape[:-1])) is not None:
            x = keep_where(tape, x, padding.kept)  # or a NaN there would reach the first weights' gradients
        for name, module in self._children():
            takes_it = padding_mask is not None and _takes_padding_mask(name, module)
            x = tape.run(name, module, x, **({"padding_mask": padding_mask} if takes_it else {}))
        return x


def _takes_padding_mask(name: str, module: Module) -> bool:
    if takes(module, "padding_mask"):
        return True
    attends = any(isinstance(part, AttentionLayer) for _, part in module.named_modules())
    if attends and not takes(module, "padding_mask", unnamed=True):
        raise ConfigError(f"{type(module).__name__} (at {name}) holds an attention layer, so it must take padding_mask")
    return attends
