"""A headwise parameter that is a view of a torch one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Self, cast

from torch import Tensor, nn

from headwise import Parameter, StateError

_substitutes = ContextVar[Mapping[Parameter, Tensor]]("headwise_substitutes", default=MappingProxyType({}))


class SharedParameter(Parameter):
    """Keeps nothing but `shared`, so that the value, the gradient and the flag are the same from both sides."""

    shared: Tensor
    superseded = False  # whether the wrapper now computes this weight, so that `shared` is not what it uses

    @classmethod
    def adopt(cls, parameter: Parameter) -> Self:
        """Change `parameter` in place, since modules, records and users hold it by identity."""
        if not isinstance(parameter, cls):
            tensor = nn.Parameter(parameter.data, parameter.requires_grad)
            tensor.grad = parameter.grad
            parameter.__class__, parameter.__dict__ = cls, {"shared": tensor}
        adopted = cast(Self, parameter)
        adopted.superseded = False
        return adopted

    @property
    def tensor(self) -> Tensor:
        return _substitutes.get().get(self, self.shared)

    @property
    def data(self) -> Any:
        if self.superseded and self not in _substitutes.get():
            raise StateError(
                "a weight of this module is parametrized or replaced in its torch wrapper, so only the wrapper has it; "
                "merge it with torch.nn.utils.parametrize.remove_parametrizations, or wrap the module again to drop it"
            )
        return self.tensor.detach()

    @data.setter
    def data(self, array: Any) -> None:
        if isinstance(array, Tensor):
            self.tensor.data = array
        else:  # the module is moving to another backend, which ends the sharing
            plain = Parameter(array, None, self.requires_grad)
            self.__class__, self.__dict__ = Parameter, vars(plain)  # type: ignore[assignment]

    @property
    def grad(self) -> Any:
        return self.tensor.grad

    @grad.setter
    def grad(self, array: Any) -> None:
        self.tensor.grad = array

    @property
    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.tensor.requires_grad_(flag)


@contextmanager
def substituted(parameters: Sequence[SharedParameter], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, on this thread alone, each parameter is a new leaf with the value of its entry in `tensors`.

    Those need not be the wrapper's own: `torch.func.functional_call` and parametrizations put others in their place.
    """
    leaves = (tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors)
    token = _substitutes.set({**_substitutes.get(), **dict(zip(parameters, leaves, strict=True))})
    try:
        yield
    finally:
        _substitutes.reset(token)
