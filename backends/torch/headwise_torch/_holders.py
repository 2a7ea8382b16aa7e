"""The tree of torch modules that holds a wrapper's parameters, and the check that nothing in it would be ignored."""

from operator import attrgetter
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from headwise import ConfigError, Linear, Module
from headwise_torch._shared_parameter import SharedParameter

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_INSTEAD = (
    "To adapt a weight, as LoRA does, use torch.nn.utils.parametrize.register_parametrization on it; "
    "to run a module of your own there, put a hw.Module in the headwise module and call as_torch_module again"
)


class Holder(nn.Module):
    """Has a headwise module's parameters under their dotted names. One that is put in their place is shared too."""

    def __init__(self, shared: dict[str, SharedParameter]) -> None:
        super().__init__()
        for name, parameter in shared.items():
            head, _, rest = name.partition(".")
            if not rest:
                self.register_parameter(name, parameter.tensor)  # type: ignore[arg-type]
            elif head not in self._modules:
                below = {key.partition(".")[2]: each for key, each in shared.items() if key.startswith(f"{head}.")}
                self.add_module(head, _Weights(below))
        self._shared = shared

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._refresh_shared()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._refresh_shared()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._refresh_shared()

    def _refresh_shared(self) -> None:
        for name, parameter in vars(self).get("_shared", {}).items():
            *path, leaf = name.split(".")
            holder: Any = self
            for part in path:
                holder = getattr(holder, part, None)
            tensor = getattr(holder, "_parameters", {}).get(leaf)
            parameter.superseded = tensor is None
            if isinstance(tensor, nn.Parameter):
                parameter.shared = tensor


class _Weights(Holder):
    """Stands for a sub-module. It is never called."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={tuple(p.shape)}" for name, p in self.named_parameters(recurse=False))


def check_unchanged(wrapper: Holder, module: Module) -> None:
    """A call reads the parameters and calls no sub-module, so refuse any other change on either side."""
    if dict(module.named_parameters()) != wrapper._shared:
        raise ConfigError("the headwise module's parameters were replaced after it was wrapped; wrap it again")
    for path, part in module.named_modules():
        try:
            holder = attrgetter(path)(wrapper) if path else wrapper
        except AttributeError:
            holder = None
        prefix = f"{path}." if path else ""
        own = {name[len(prefix) :].partition(".")[0] for name in wrapper._shared if name.startswith(prefix)}
        if path and (own or holder is not None):
            _check_placeholder(path, holder, part, bool(own))
        if holder is not None:
            members = {name for name, each in (holder._modules | holder._parameters).items() if each is not None}
            if added := sorted((members - own) & vars(part).keys()):
                raise ConfigError(f"{prefix}{added[0]} was added to the wrapper, but the headwise module has none")
            if lost := sorted(name for name in own if getattr(holder, name, None) is None):
                raise ConfigError(f"{prefix}{lost[0]} was taken from the wrapper, but the headwise module needs it")


def _check_placeholder(path: str, holder: Any, part: Module, has_weights: bool) -> None:
    kind = type_before_parametrizations(holder) if isinstance(holder, nn.Module) else type(holder)
    same_function = kind is _Weights or (kind is nn.Linear and type(part) is Linear)
    if not (has_weights and same_function) or "forward" in vars(holder):
        raise ConfigError(f"{path} was replaced by a {kind.__name__}, whose forward would never run. {_INSTEAD}")
    if any(getattr(holder, hooks) for hooks in _HOOKS):
        raise ConfigError(
            f"{path} has a hook, which would never fire: the wrapper runs as one operation. "
            f"Put the hook on the wrapper or on a parameter. {_INSTEAD}"
        )
