"""Sees each torch call on one thread, and hands it to its rule."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from headwise import UnsupportedRuleError
from headwise_torch._modes import RelevanceMode
from headwise_torch._relevance import layers, rules, user_rules
from headwise_torch._relevance.function_calls import FunctionCall, has_rule
from headwise_torch._relevance.lineage import Lineage, elementwise
from headwise_torch._relevance.liveness import Liveness
from headwise_torch._relevance.operation import (
    Context,
    Operation,
    floats_in,
    map_tensors,
    no_rule_message,
    running_modules,
    tensors_in,
)
from headwise_torch._relevance.table import Entry, is_linear, is_product, look_up

_DISPATCH_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_is_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_is_excluded, _AUTOGRAD_KEY = (
    torch._C._dispatch_tls_is_dispatch_key_excluded,
    torch._C.DispatchKey.AutogradFunctionality,
)
_is_forward_mode_on = torch._C._is_fwd_grad_enabled


class RuleMode(RelevanceMode):
    """torch takes a mode off its stack while the mode handles a call, so the code here runs outside the rules."""

    def __init__(self, context: Context) -> None:
        self.context, self.liveness = context, Liveness(context.attention)
        self.written_buffers: list[Tensor] = []
        self._entered: Callable[..., Any] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _is_compiling():  # a compiled graph would run outside the rules
            return torch.compiler.disable(self.__torch_function__)(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        entry, kwargs, liveness, caller = look_up(func), kwargs or {}, self.liveness, sys._getframe(1)
        while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # such as that of `torch.device`
            caller = caller.f_back
        # Forward mode is off inside every autograd.Function.
        if liveness.call or not _is_forward_mode_on() or user_rules.registered_code or has_rule(caller.f_code):
            liveness.follow_stack(caller)
        del caller
        if entry.inspects:
            if entry.name == "requires_grad":  # a reentrant checkpoint asks its outputs, and then goes back from them
                liveness.lineage(args[0])
            elif entry.exports and liveness.call and liveness.is_live(args[0]):
                liveness.call.is_opaque = True
            return func(*args, **kwargs)
        if entry.describe and not (liveness.call or user_rules.registered or "out" in kwargs) and _is_grad_enabled():
            # Half of all calls only move or cast a live value, and can be spared the rest.
            x = args[0] if args else None
            if type(x) is Tensor and (source := liveness.lineage(x)) and not source.held:
                if (result := func(*args, **kwargs)) is not x:
                    self._tag_results(result, entry.describe(source), (x,))
                return result
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if liveness.call and liveness.call.rule:
            return self._inside_a_rule(entry, func, args, kwargs, tensors)
        if not _is_grad_enabled() and tensors and not entry.differentiates:
            if _is_excluded(_AUTOGRAD_KEY) and not torch.is_inference_mode_enabled():
                return func(*args, **kwargs)  # a `__torch_dispatch__` calls it, from below autograd
            # `no_grad` saves memory, and says nothing of what a result depends on.
            with torch.inference_mode(False), torch.enable_grad():
                return self._handle(entry, func, args, kwargs, tensors)
        return self._handle(entry, func, args, kwargs, tensors)

    def under_rules(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _handle(
        self, entry: Entry, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        liveness, lineages, live, are_ready = self.liveness, {}, [], True
        for x in tensors:
            if (lineage := liveness.lineage(x)) is not None:
                lineages[id(x)] = lineage
            if lineage is not None and not lineage.held:
                live.append(x)
            elif x.requires_grad or x.is_inference():
                are_ready = False
        if liveness.call is not None:
            self._note_operands(liveness.call, entry, tensors, live, lineages)
        if entry.differentiates:
            if live and not liveness.in_reverse:
                advice = "The rules would change its result"
                raise UnsupportedRuleError(no_rule_message("a gradient that is taken inside the forward pass", advice))
            return self.under_rules(_without_dispatch(func), *args, **kwargs)
        if not live or entry.makes_constant:
            return self._constant(entry, func, args, kwargs, tensors, [] if entry.makes_constant else lineages.values())

        own_rule = user_rules.rule_of(func, entry.name) if user_rules.registered else None
        if own_rule is None and isinstance(func, FunctionType) and func is not self._entered:
            outer, self._entered = self._entered, func  # a wrapper may dispatch again, and is then taken by its name
            try:
                return self.under_rules(_without_dispatch(func), *args, **kwargs)
            finally:
                self._entered = outer
        if kwargs and isinstance(out := kwargs.get("out"), Tensor):
            rest = {name: value for name, value in kwargs.items() if name != "out"}
            return self.under_rules(lambda: out.copy_(func(*args, **rest)))

        target = args[0] if entry.in_place and isinstance(args[0], Tensor) else None
        if target is not None and isinstance(target if target._base is None else target._base, nn.Parameter):
            return self._constant(entry, func, args, kwargs, tensors, [])
        if not are_ready:
            args, kwargs = map_tensors(lambda x: x if x is target else _as_operand(x, lineages), args, kwargs)
        op = Operation(self.context, entry.name, func, list(args), kwargs.copy(), lineages, target, self.under_rules)
        rule = entry.rule if own_rule is None else _from_user_rule(own_rule)
        if target is not None:
            return self._apply_in_place(rule, op, target)
        result, lineage = rule(op)
        if liveness.call and not liveness.call.is_checkpoint and rule in (layers.softmax, rules.piecewise_linear):
            result = result.clone()  # autograd saves these results, and a Function's forward is free to write to them
        self._tag_results(result, lineage, tensors)
        return result

    def _tag_results(self, result: Any, lineage: Lineage, operands: Sequence[Tensor]) -> None:
        if not isinstance(result, Tensor):
            for output in floats_in(result):
                self._tag_results(output, replace(lineage, root=-1), operands)
        elif id(result) not in map(id, operands) and (result.is_floating_point() or result.is_complex()):
            self.liveness.tag(result, lineage)
            base = result._base  # `linear`, `einsum` and `reshape` may return a view of a new tensor
            if base is not None and id(base) not in map(id, operands) and self.liveness.is_untagged(base):
                self.liveness.tag(base, lineage)

    def _apply_in_place(self, rule: rules.Rule, op: Operation, target: Tensor) -> Any:
        base = target._base
        before = None if base is None else self.liveness.lineage(base)
        if not op.is_live(target):
            whole = target if base is None else base
            if whole.requires_grad and whole.grad_fn is None:
                raise UnsupportedRuleError(
                    no_rule_message(f"the operation {op.name}_ on a leaf that requires a gradient", "Write to a copy")
                )
            if not whole.requires_grad and any(whole is x for m in running_modules() for x in m._buffers.values()):
                self.written_buffers.append(whole)
        result, lineage = rule(op)
        if result is not None and result is not target:
            lineage.held = lineage.held or not result.requires_grad
            result = target.copy_(result)
        if floats_in(target):
            self.liveness.tag(target, lineage)
            if base is not None:
                self.liveness.tag(base, Lineage([lineage] if before is None else [before, lineage]))
        return result

    def _constant(
        self,
        entry: Entry,
        func: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        parents: Any,
    ) -> Any:
        """A call with no live operand stays outside autograd, though a parameter is among its operands."""
        originals = {}

        def detached(x: Tensor) -> Tensor:
            originals[id(alias := x.detach() if x.requires_grad else x)] = x
            return alias

        base = args[0]._base if entry.in_place and args and isinstance(args[0], Tensor) else None
        if base is not None and self.liveness.is_live(base):  # a held part of a live tensor
            func, args = Tensor.copy_, (args[0], func(args[0].detach().clone(), *args[1:], **kwargs))
            op = Operation(self.context, "copy", func, list(args), {}, {}, args[0], self.under_rules)
            return self._apply_in_place(rules.copy, op, args[0])
        if any(x.requires_grad for x in tensors):
            args, kwargs = map_tensors(detached, args, kwargs)
        result = func(*args, **kwargs)
        result = originals.get(id(result), result)
        if parents or self.liveness.call is not None:
            for output in floats_in(originals.get(id(args[0]), args[0]) if entry.in_place and args else result):
                if entry.in_place or not any(output is x for x in tensors):
                    self.liveness.tag(output, elementwise(list(parents), held=True) if parents else None)
        return result

    def _inside_a_rule(
        self, entry: Entry, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        call: Any = self.liveness.call
        live = [x for x in tensors if self.liveness.is_live(x)]
        arguments = tensors_in((*call.args, *call.kwargs.values()))
        writes = entry.in_place and any(args[0] is x for x in arguments) and self.liveness.is_live(args[0])
        if writes or (not entry.makes_constant and not all(any(x is each for each in arguments) for x in live)):
            raise UnsupportedRuleError(
                f"{call.function.__name__} cannot have a rule as a whole: it "
                + ("writes to an argument" if writes else "reads a tensor that depends on the input and is no argument")
            )
        return self._constant(entry, func, args, kwargs, tensors, [])

    def _note_operands(
        self, call: FunctionCall, entry: Entry, tensors: list[Tensor], live: list[Tensor], lineages: dict[int, Lineage]
    ) -> None:
        outer: FunctionCall | None = call
        while outer is not None:
            older = [x for x in live if lineages[id(x)].index < outer.first_index]
            if not all(any(x is each for each in outer.args) for x in older):
                outer.is_self_contained = False
            outer = outer.outer
        if call.is_checkpoint:
            return
        if entry.name.startswith("bitsandbytes::"):
            call.is_quantized = True
            call.is_linear = call.is_linear and not self.context.layer_gamma()
        elif live and not entry.makes_constant:
            call.is_linear = call.is_linear and is_linear(entry.rule)
            call.is_opaque = call.is_opaque or entry.rule is rules.detach
        arguments = tensors_in(call.args)
        others = [x for x in floats_in(tensors) if id(x) not in lineages and not any(x is a for a in arguments)]
        if not all(isinstance(x, nn.Parameter) or self.liveness.was_made_inside(x) for x in others):
            call.has_unseen_tensor = True
        if call.has_unseen_tensor and live and others and not is_product(entry.rule):
            call.is_opaque = True  # a factor that is taken for a constant is held, but a term's relevance is lost


def _as_operand(x: Tensor, lineages: dict[int, Lineage]) -> Tensor:
    """`x` as a rule gets it: unless it is live, outside autograd, and fit to be saved for the way back."""
    lineage = lineages.get(id(x))
    if lineage is not None and not lineage.held:
        return x
    operand = x.clone() if x.is_inference() else x.detach() if x.requires_grad else x
    if lineage is not None:
        lineages[id(operand)] = lineage
    return operand


def _from_user_rule(rule: user_rules.UserRule) -> rules.Rule:
    def apply(op: Operation) -> rules.Result:
        op.operands("input")
        op.make_out_of_place()
        result, flags = op.run(Tensor.detach), [*map(op.is_live, op.args)]
        for output in floats_in(result):
            call = user_rules.RuleCall(op.func, op.args, op.kwargs, flags, output, op.context.attention)
            user_rules.apply_rule(rule, call, op.is_live)
        return result, user_rules.lineage_under(rule, op.parents)

    return apply


@cache
def _without_dispatch(func: FunctionType) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body, though a mode is on."""
    names = func.__globals__ | dict.fromkeys(_DISPATCH_CHECKS, lambda *_: False)
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy
