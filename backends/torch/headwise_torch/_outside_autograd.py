"""Refuses torch's backward pass where it would stop at a bare module or function without a word.

Their outputs are outside autograd, which is right for `backward` by hand, and wrong in a model that torch trains. Which
of the two it is shows only later. So a doubtful output stays untracked, but carries a mark into whatever is computed
from it, and a backward pass from a marked tensor raises.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from headwise import StateError

_MESSAGE = (
    "torch's backward pass would stop at a bare headwise module or function, which is outside autograd: "
    "no gradient would reach its input or its weights. To train through a module, use "
    "headwise_torch.as_torch_module(module) in its place; for a function, use hw.functional.vjp. "
    "If the gradient is meant to stop there, call .detach() on its output"
)
_FUNCTIONAL_APIS = ("torch.autograd.functional", "torch._functorch.eager_transforms")
_AS_PLAIN = ("detach", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__")
_PLAIN_ATTRIBUTES = (Tensor.data.__get__, Tensor.grad.__get__)  # type: ignore[attr-defined,union-attr]


def mark_if_untracked(output: Tensor, inputs: Sequence[object], trainable: bool) -> Tensor:
    """Doubtful: an input is part of autograd's graph, or an `nn.Module` is running weights that it does not have."""
    if not torch.is_grad_enabled():
        return output
    tracked = any(isinstance(x, Tensor) and (x.requires_grad or is_marked(x)) for x in inputs)
    if tracked and any(frame.f_globals.get("__name__") in _FUNCTIONAL_APIS for frame in _callers()):
        raise StateError(_MESSAGE)  # they take an untracked output for a constant, and return zeros
    return mark(output.detach()) if tracked or (trainable and _inside_a_torch_module()) else output


def is_marked(x: object) -> bool:
    """After `requires_grad_()` the mark means nothing: the caller then collects that gradient."""
    return isinstance(x, _OutsideAutograd) and not (x.requires_grad and x.is_leaf)


def mark(x: Tensor) -> Tensor:
    if type(x) is Tensor and x.is_floating_point():
        x.__class__ = _OutsideAutograd
    return x


class _OutsideAutograd(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _AS_PLAIN and args:
                return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
            if name in ("backward", "grad") and any(map(is_marked, tree_leaves(args[:1]))):
                raise StateError(_MESSAGE)
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            takes_no_values = name.endswith("_like") or name.startswith("new_") or func in _PLAIN_ATTRIBUTES
            if takes_no_values or _grad_disabled_by_user() or not any(map(is_marked, operands)):
                return func(*args, **kwargs)
            if any(x.requires_grad for x in operands):
                args, kwargs = tree_map_only(_OutsideAutograd, _Refusal.before, (args, kwargs))
            result = func(*args, **kwargs)
            if name == "__setitem__" or (name.endswith("_") and result is operands[0]):  # it wrote in place
                mark(operands[0])
            for each in result if isinstance(result, tuple | list) else (result,):
                if not any(each is x for x in operands):
                    mark(each)
            return result


class _Refusal(torch.autograd.Function):
    """Enters the graph with a marked tensor, since code that torch has compiled may lose the mark further on."""

    @classmethod
    def before(cls, x: Tensor) -> Any:
        return x if x.requires_grad else cls.apply(x.detach().requires_grad_())  # type: ignore[no-untyped-call]

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise StateError(_MESSAGE)


def _grad_disabled_by_user() -> bool:
    """Tracking is also off inside an `autograd.Function`, which torch tells apart by stopping forward mode too."""
    return torch.is_inference_mode_enabled() or (not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled())


def _inside_a_torch_module() -> bool:
    """Whether a method of one is among the callers. torch has no hook for an attribute that is not a module."""
    return any(
        frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), nn.Module)
        for frame in _callers()
    )


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
