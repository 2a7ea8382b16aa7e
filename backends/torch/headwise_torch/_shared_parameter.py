"""A headwise parameter that is a view of a torch one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

from torch import Tensor, nn

from headwise import Parameter, StateError


class SharedParameter(Parameter):
    """Keeps nothing but `tensor`, so that the value, the gradient and the flag are the same from both sides."""

    tensor: Tensor
    superseded = False  # whether the wrapper now computes this weight, so that `tensor` is not what it uses

    @classmethod
    def adopt(cls, parameter: Parameter) -> Self:
        """Change `parameter` in place, since modules, records and users hold it by identity."""
        if not isinstance(parameter, cls):
            tensor = nn.Parameter(parameter.data, parameter.requires_grad)
            tensor.grad = parameter.grad
            parameter.__class__, parameter.__dict__ = cls, {"tensor": tensor}
        shared = cast(Self, parameter)
        shared.superseded = False
        return shared

    @property
    def data(self) -> Any:
        if self.superseded:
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
def standing_in(parameters: Sequence[SharedParameter], tensors: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, each parameter is a new leaf with the value of its entry in `tensors`.

    Those need not be the wrapper's own: `torch.func.functional_call` and parametrizations put others in their place.
    """
    own = [(parameter.tensor, parameter.superseded) for parameter in parameters]
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.tensor, parameter.superseded = tensor.detach().requires_grad_(tensor.requires_grad), False
    try:
        yield
    finally:
        for parameter, before in zip(parameters, own, strict=True):
            parameter.tensor, parameter.superseded = before
