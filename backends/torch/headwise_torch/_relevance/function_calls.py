"""Calls that torch does not dispatch: an `autograd.Function`, or a Python function that has a rule as a whole.

Only the operations inside such a call are seen. So the call is found on the stack, and each tensor that is made inside
is noted. One that is used after the call has returned is an output, and gets its place in the graph then.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from headwise_torch._relevance.delta_rule import delta_rule, is_delta_rule
from headwise_torch._relevance.lineage import next_index
from headwise_torch._relevance.nodes import attach, unchanged
from headwise_torch._relevance.operation import no_rule_message
from headwise_torch._relevance.user_rules import UserRule, registered, registered_code

_APPLY: CodeType = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_seen: dict[int, tuple[CodeType, bool]] = {}


@dataclass(eq=False)
class FunctionCall:
    """By default the rules follow the operations inside, and a Function's own backward is not used.

    Attributes:
        frame: None once the call has returned.
        rule: a rule for the call as a whole. The operations inside then run outside autograd.
        is_opaque: live values went where torch does not see them, so the operations inside are not the whole story.
        has_unseen_tensor: a float tensor has come from elsewhere. It is a constant, or a C++ extension's result.
        is_linear: no operation inside has changed a gradient.
        is_quantized: an operation inside belongs to bitsandbytes, whose matmuls have no gradient of their own.
        is_self_contained: no live value has come in but by the arguments, and none has been marked or kept inside.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    rule: UserRule | None
    frame: FrameType | None
    outer: FunctionCall | None = None
    first_index: int = field(default_factory=next_index)
    refusal: str = ""
    is_opaque: bool = False
    has_unseen_tensor: bool = False
    is_linear: bool = True
    is_quantized: bool = False
    is_self_contained: bool = True

    @property
    def is_checkpoint(self) -> bool:
        return self.function is CheckpointFunction

    def made(self, node: object) -> bool:
        return getattr(node, "_forward_cls", None) is self.function


def has_rule(code: CodeType) -> bool:
    if id(code) not in _seen:  # to hash a code object, or to list its parameters, takes longer than most rules do
        _seen[id(code)] = code, is_delta_rule(code)
    return _seen[id(code)][1] or (bool(registered_code) and code in registered_code)


def calls_on_stack(frame: FrameType | None, innermost: FunctionCall | None) -> tuple[list[FunctionCall], Any]:
    """The calls that have begun since the last look, outermost first, and the innermost known one that still runs."""
    known, call = {}, innermost
    while call is not None:
        known[call.frame], call = call, call.outer
    new = []
    while frame is not None and frame not in known:
        code = frame.f_code
        if code is _APPLY:
            function, args = frame.f_locals["cls"], frame.f_locals["args"]
            new.append(FunctionCall(function, args, {}, registered.get(function), frame))
        elif has_rule(code):
            new.append(_python_call(frame))
        frame = frame.f_back
    for call in new:
        if not call.is_checkpoint and call.rule is None:
            advice = "torch does not see all that its forward does: give it a rule with headwise_torch.register_rule"
            call.refusal = no_rule_message(f"the autograd.Function {call.function.__name__}", advice)
    return new[::-1], known.get(frame)


def _python_call(frame: FrameType) -> FunctionCall:
    code, (names, rest, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    positional, keyword_only = names[: code.co_argcount], names[code.co_argcount :]
    if code not in registered_code:
        rule = partial(delta_rule, positional)
        return FunctionCall(FunctionType(code, {}), [values[name] for name in positional], {}, rule, frame)
    args = [values[name] for name in positional] + list(values[rest] if rest else ())
    kwargs = {name: values[name] for name in keyword_only} | (values[keywords] if keywords else {})
    return FunctionCall(registered_code[code], args, kwargs, registered[registered_code[code]], frame)


def use_own_backward(output: Tensor, args: Sequence[Any], live: Sequence[bool]) -> None:
    """Call the Function's backward from a node of ours, so that no gradient goes on to a parameter among `args`."""
    follower: Any = attach(output.new_empty(0), [output], unchanged)  # it keeps the Function's node alive
    position, positions = output.output_nr, [index for index, is_live in enumerate(live) if is_live]

    def backward(grad: Tensor) -> Sequence[Tensor | None]:
        node = follower.grad_fn.next_functions[0][0]
        grads = [
            grad if index == position else grad.new_zeros((), dtype=each.dtype).expand(each.shape)
            for index, each in enumerate(node._input_metadata)
        ]
        found = node.apply(*grads)
        return [(found if isinstance(found, tuple) else (found,))[index] for index in positions]

    attach(output, [args[index] for index in positions], backward, under_rules=True)
