"""Rules that a user gives to an operation, an `autograd.Function` or a Python function."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor

from headwise import ConfigError, UnsupportedRuleError
from headwise_torch._relevance.lineage import Lineage, Nonlinearity, elementwise
from headwise_torch._relevance.nodes import attach, widened
from headwise_torch._relevance.operation import floats_in, map_tensors, tensors_in


@dataclass(frozen=True)
class RuleCall:
    """One call of an operation, as its rule sees it on the way back. Every tensor is detached.

    Attributes:
        function: what was called.
        args, kwargs: its arguments. For a Python function, `args` has each one that could be given by position.
        live: for each of `args`, whether it depends on an input.
        output: the result on which the gradient arrives. The rule runs once for each one that the score depends on.
        attention: "attnlrp" or "cplrp".
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    live: Sequence[bool]
    output: Tensor
    attention: str


UserRule = Callable[[RuleCall, Tensor], Sequence[Tensor | None] | Tensor]
registered: dict[Hashable, UserRule] = {}
registered_code: dict[Hashable, Callable[..., Any]] = {}  # a Python function is known by its frame's code


class RuleHandle:
    """`remove()`, or the end of a `with` block, brings back the rule that there was before."""

    def __init__(self, key: Hashable, before: UserRule | None) -> None:
        self._key, self._before = key, before

    def remove(self) -> None:
        if self._before is not None:
            registered[self._key] = self._before
        else:
            registered.pop(self._key, None)
            registered_code.pop(getattr(self._key, "__code__", None), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register_rule(operation: Callable[..., Any], rule: str | UserRule) -> RuleHandle:
    """Give a rule to a torch function, a custom operator, an `autograd.Function` class or a Python function.

    `rule` is "linear", "elementwise", "product" or "held", or a function `(call, grad)` that returns the modified
    gradient of each of `call.args`. It takes the place of any built-in rule, and changes nothing outside `relevance`
    and `Recording`.
    """
    if isinstance(rule, str) and rule in _NAMED:
        rule = _NAMED[rule]
    if not callable(rule):
        raise ConfigError(f"rule must be one of {', '.join(map(repr, _NAMED))}, or a function; got {rule!r}")
    is_class = isinstance(operation, type)
    if not callable(operation) or isinstance(operation, torch.nn.Module) or is_class != _is_function_class(operation):
        raise ConfigError(
            "operation must be a torch function, an autograd.Function class or a Python function, such as a module "
            f"class's forward; got {operation!r:.200}"
        )
    operation = getattr(operation, "_opoverload", operation)  # what `torch.library.custom_op` returns
    operation = getattr(operation, "overloadpacket", operation)
    if inspect.ismethod(operation):
        operation = operation.__self__ if _is_function_class(operation.__self__) else operation.__func__  # type: ignore[assignment]
    if isinstance(operation, FunctionType) and not _is_torchs(operation):
        operation = inspect.unwrap(operation)
        registered_code[operation.__code__] = operation
    handle = RuleHandle(operation, registered.get(operation))
    registered[operation] = rule
    return handle


def _is_function_class(operation: object) -> bool:
    return isinstance(operation, type) and issubclass(operation, torch.autograd.Function)


def _is_torchs(operation: Callable[..., Any]) -> bool:
    return "handle_torch_function" in getattr(getattr(operation, "__code__", None), "co_names", ())


def rule_of(func: Callable[..., Any], name: str) -> UserRule | None:
    """The rule of `torch.floor` serves `x.floor()` too."""
    func = getattr(func, "overloadpacket", func)
    twins = (func, getattr(torch, name, None), getattr(Tensor, name, None))
    return next((registered[each] for each in twins if callable(each) and each in registered), None)


def apply_rule(rule: UserRule, call: RuleCall, is_live: Callable[[Tensor], bool]) -> None:
    """Attach `rule` to `call.output`. Autograd saves the call's tensors, so that a checkpoint can drop them."""
    if rule is hold:
        return
    name = getattr(call.function, "__qualname__", call.function)
    tensors, positions = tensors_in((*call.args, *call.kwargs.values())), [i for i, x in enumerate(call.live) if x]
    if sum(map(is_live, tensors)) != len(positions):
        raise UnsupportedRuleError(f"the rule of {name} needs each tensor that depends on the input passed by position")
    args, kwargs = map_tensors(lambda _: _SAVED, call.args, call.kwargs)
    template = replace(call, args=args, kwargs=kwargs, output=_SAVED)

    def backward(grad: Tensor, output: Tensor, *saved: Tensor) -> Sequence[Tensor | None]:
        remaining = iter(saved)
        args, kwargs = map_tensors(lambda _: next(remaining), template.args, template.kwargs)
        found = rule(replace(template, args=args, kwargs=kwargs, output=output), grad)
        found = (found,) if isinstance(found, Tensor) else found
        if not isinstance(found, Sequence) or len(found) <= positions[-1]:
            raise UnsupportedRuleError(f"the rule of {name} must return a gradient for its argument {positions[-1]}")
        return [found[position] for position in positions]

    attach(call.output, [call.args[i] for i in positions], backward, [call.output.detach().clone(), *tensors])


_SAVED = torch.empty(0)


def lineage_under(rule: UserRule, parents: Sequence[Lineage]) -> Lineage:
    if rule is hold or rule is _slope:
        return elementwise(parents, Nonlinearity.ACTIVATION, held=rule is hold)
    return Lineage(parents, mixes=True)


def true_gradient(call: RuleCall, grad: Tensor) -> Sequence[Tensor | None]:
    """The operation runs again, under autograd."""
    with torch.enable_grad():
        args = [x.detach().requires_grad_() if live else x for x, live in zip(call.args, call.live, strict=True)]
        results = floats_in(getattr(call.function, "apply", call.function)(*args, **call.kwargs))
    candidates = [each for each in results if each.shape == call.output.shape]
    result = candidates[0] if len(candidates) == 1 else min(candidates, key=lambda x: x.dist(call.output).item())
    found = iter(torch.autograd.grad(result, [x for x, live in zip(args, call.live, strict=True) if live], grad))
    return [next(found) if live else None for live in call.live]


def _equal_shares(call: RuleCall, grad: Tensor) -> Sequence[Tensor | None]:
    return true_gradient(call, grad / sum(call.live))


def _slope(call: RuleCall, grad: Tensor) -> Sequence[Tensor | None]:
    position = call.live.index(True)
    x = call.args[position]
    if sum(call.live) > 1 or x.shape != call.output.shape:
        raise UnsupportedRuleError('the rule "elementwise" needs one live operand, in the shape of the result')
    return [None] * position + [(widened(call.output) / x).masked_fill_(x == 0, 0.0).mul_(grad)]


def hold(call: RuleCall, grad: Tensor) -> Sequence[Tensor | None]:
    return [None] * len(call.args)


_NAMED: dict[str, UserRule] = {"linear": true_gradient, "elementwise": _slope, "product": _equal_shares, "held": hold}
