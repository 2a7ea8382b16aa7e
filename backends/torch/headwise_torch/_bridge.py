"""A headwise module as a `torch.nn.Module`, with headwise's backward pass as its node in autograd."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from headwise import ConfigError, DeviceError, Module, MultiHeadAttention, StateError, inference
from headwise._internal.passes import forget, record
from headwise.ops import Pass
from headwise_torch._backend import TorchBackend
from headwise_torch._holders import Holder, check_unchanged
from headwise_torch._outside_autograd import is_marked, mark
from headwise_torch._shared_parameter import SharedParameter, substituted


def as_torch_module(module: Module) -> "TorchModule":
    """Wrap a module that is on a torch device. Both then have the same parameters, gradients and frozen flags."""
    return TorchModule(module)


class TorchModule(Holder):
    """What `as_torch_module` returns. Its parameters have the same dotted names as those of `headwise_module`."""

    def __init__(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise ConfigError(f"module must be a headwise module, got a {type(module).__name__}")
        _check_on_torch(module)
        super().__init__({name: SharedParameter.adopt(parameter) for name, parameter in module.named_parameters()})
        self.headwise_module = module
        for _, part in module.named_modules():
            if isinstance(part, MultiHeadAttention):
                part.seed_dropout(None)  # a checkpoint restores torch's generator before its second run, and no other
        super().train(module.is_training)
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, **options: Any) -> Tensor:
        """`options`, such as `padding_mask`, go to the headwise module."""
        module = self.headwise_module
        _check_on_torch(module)
        check_unchanged(self, module)
        parameters, tensors = list(self._shared.values()), [attrgetter(name)(self) for name in self._shared]
        if not all(isinstance(parameter, SharedParameter) for parameter in parameters):
            raise DeviceError("the module left torch, which ended the sharing; call as_torch_module on it again")
        if not isinstance(x, Tensor):
            raise DeviceError(f"x must be a torch.Tensor, got a {type(x).__name__}")
        inputs = [x, options.pop("memory")] if isinstance(options.get("memory"), Tensor) else [x]
        if tensors and torch.is_autocast_enabled(x.device.type):
            inputs = [each.to(tensors[0].dtype) if each.is_floating_point() else each for each in inputs]
        x, memory = inputs[0], inputs[1] if len(inputs) > 1 else None
        with substituted(parameters, tensors), torch.autocast(x.device.type, enabled=False):
            _match_device_and_dtype(module, tensors[0] if tensors else x)
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *tensors)):
                y: Tensor = _Call.apply(module, parameters, options, x, memory, *tensors)  # type: ignore[no-untyped-call]
            else:
                with inference():
                    y = module(x, **_with_memory(options, memory))
        return mark(y) if any(map(is_marked, inputs)) and torch.is_grad_enabled() else y

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.headwise_module.set_training(mode)
        return self

    def extra_repr(self) -> str:
        return repr(self.headwise_module)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ConfigError("nn.DataParallel cannot copy a wrapped headwise module; use DistributedDataParallel")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every one of torch's moves and casts comes through here."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._sync_parameters()
        return self

    def _sync_parameters(self) -> None:
        """torch may have put new tensors in the place of the parameters."""
        self._refresh_shared()
        parameters = [parameter for parameter in self._shared.values() if isinstance(parameter, SharedParameter)]
        tensors = [parameter.tensor for parameter in parameters]
        if tensors and not tensors[0].is_meta and isinstance(self.headwise_module.backend, TorchBackend):
            with substituted(parameters, tensors):  # torch has moved the tensors themselves
                _match_device_and_dtype(self.headwise_module, tensors[0])


class _Call(torch.autograd.Function):
    """Each call has a record of its own, so a module may be called many times before a backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        module: Module,
        parameters: Sequence[SharedParameter],
        options: dict[str, Any],
        x: Tensor,
        memory: Tensor | None,
        *tensors: Tensor,
    ) -> Any:
        # The kernels' own small graphs belong to the record: an outer checkpoint must not run again for each.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            y, ctx.record = record(module, x, **_with_memory(options, memory))
        ctx.parameters = parameters
        ctx.save_for_backward(*tensors)  # so that autograd notices a change in place before the backward pass
        ctx.input_links = [_link(each) for each in (x, memory) if each is not None and each.requires_grad]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parameters = ctx.parameters
        weights = ctx.saved_tensors
        wanted = zip(weights, ctx.needs_input_grad[5:], strict=True)
        if ctx.record is None:
            raise RuntimeError("this call has been through a backward pass already; give that one retain_graph=True")
        tensors = [tensor.detach().requires_grad_(needed) for tensor, needed in wanted]
        with torch.no_grad(), substituted(parameters, tensors), torch.autocast(grad.device.type, enabled=False):
            result = ctx.record.reverse(Pass.GRADIENT, [grad])
            gradients = [_total(result.gradients.get(parameter), parameter.grad) for parameter in parameters]
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.record.release()  # or the activations would last as long as the loss does
            ctx.record = None
        found = [*(*result.signals, None)[:2], *gradients]
        if torch.is_grad_enabled():  # create_graph=True
            sources = (grad, *ctx.input_links, *weights)
            found = [None if each is None else _NoSecondDerivative.apply(each, *sources) for each in found]  # type: ignore[no-untyped-call]
        return None, None, None, *found


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all that it depends on. torch's `once_differentiable` does not, and lets zeros through."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise StateError(
            "a module wrapped by as_torch_module has no second derivative; headwise_torch.MultiheadAttention has one"
        )


def _link(x: Tensor) -> Tensor:
    """A tensor that follows `x` in autograd's graph, and holds none of its memory."""
    with torch.enable_grad():
        return x[..., :0].clone()


def _with_memory(options: dict[str, Any], memory: Tensor | None) -> dict[str, Any]:
    return options if memory is None else options | {"memory": memory.detach()}


def _total(returned: Tensor | None, added: Tensor | None) -> Tensor | None:
    """Built-in modules return their gradients, and a user's own module adds them to the stand-in's `grad`."""
    return added if returned is None else returned if added is None else returned + added


def _check_on_torch(module: Module) -> None:
    if not isinstance(module.backend, TorchBackend):
        raise DeviceError(
            f"the module must be on a torch device, got {module.device!r}; call its .to('torch'), then as_torch_module"
        )


def _match_device_and_dtype(module: Module, tensor: Tensor) -> None:
    """Give `module` the device and dtype of `tensor`."""
    if not module.backend.owns(tensor) or module.backend.dtype(module.dtype) != tensor.dtype:
        module.to(f"torch:{tensor.device}", str(tensor.dtype))


def _after_loading(wrapper: TorchModule, _: object) -> None:
    wrapper._sync_parameters()
    forget(wrapper.headwise_module)
