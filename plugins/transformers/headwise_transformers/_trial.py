"""A short forward pass that notes every call of a module, and every result of attention."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from headwise_transformers._runner import Runner

_COPIED = 1 << 20  # a larger tensor is not copied, so a write in place makes a check on it fail


class Seen:
    """A tensor as it was when a module got it or gave it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, tensor._version
        self.value = tensor.clone() if tensor.numel() <= _COPIED else tensor

    @property
    def is_overwritten(self) -> bool:
        return self._tensor._version != self._version


@dataclass(eq=False)
class ModuleCall:
    """Attributes:
    inputs: the float tensors among its arguments. `first` is the index or the keyword of the first.
    attended: how many results attention had given when it began, and when it ended.
    is_added: for an embedding table, whether its output, perhaps reshaped or scaled, went into a sum.
    """

    name: str
    module: nn.Module
    in_encoder: bool
    inputs: list[Seen]
    first: int | str | None
    attended: range
    output: Seen | None = None
    is_added: bool = False
    children: list["ModuleCall"] = field(default_factory=list)

    def walk(self) -> Iterator["ModuleCall"]:
        """The calls inside it, each before its own."""
        for child in self.children:
            yield child
            yield from child.walk()


class Trial(TorchFunctionMode):
    """Attributes:
    attention_results: of fused attention, and of the first matmul after each softmax.
    """

    def __init__(self, runner: Runner, tensors: Mapping[str, Any]) -> None:
        self.attention_results, self._after_softmax, self._encoder = list[Tensor](), False, runner.encoder
        self.root = ModuleCall("", runner.module, False, [], None, range(0))
        self._stack, self._thread = [self.root], threading.get_ident()
        self._tables = WeakIdKeyDictionary()  # from a tensor to the call of the table that it comes from alone
        with ExitStack() as hooks, runner.borrowed(), torch.inference_mode(False), torch.no_grad():
            for name, module in runner.module.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._begin, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._end))
            with self:
                self.outputs = runner(tensors)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention" or (
            self._after_softmax and name in ("matmul", "__matmul__", "bmm", "einsum")
        ):
            self.attention_results.append(result.clone())
            self._after_softmax = False
        self._after_softmax |= name == "softmax"
        operands = [x for x in args if _is_float(x) and x.ndim]
        for table in filter(None, map(self._tables.get, operands)):
            table.is_added |= name.strip("_") in ("add", "iadd", "radd")
            if len(operands) == 1 and _is_float(result):
                self._tables[result] = table
        return result

    def _begin(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == self._thread:
            floats = {key: x for key, x in (*enumerate(args), *kwargs.items()) if _is_float(x)}
            in_encoder, count = self._stack[-1].in_encoder or module is self._encoder, len(self.attention_results)
            call = ModuleCall(
                name, module, in_encoder, [*map(Seen, floats.values())], next(iter(floats), None), range(count, count)
            )
            self._stack[-1].children.append(call)
            self._stack.append(call)

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            call, first = self._stack.pop(), output[0] if isinstance(output, tuple | list) and output else output
            call.output = Seen(first) if _is_float(first) else None
            if call.output is not None and is_table(module):
                self._tables[first] = call
            call.attended = range(call.attended.start, len(self.attention_results))


def is_table(module: Any) -> bool:
    """Whether it is an embedding, or PEFT's wrapper of one."""
    inner = (getattr(module, name, None) for name in ("base_layer", "original_module"))
    return isinstance(module, nn.Embedding) or any(isinstance(each, nn.Embedding) for each in inner)


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and not isinstance(x, nn.Parameter)
