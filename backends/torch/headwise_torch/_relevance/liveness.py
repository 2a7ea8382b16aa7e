"""Which tensors depend on an input."""

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from headwise_torch._relevance.function_calls import FunctionCall, calls_on_stack, use_own_backward
from headwise_torch._relevance.lineage import Lineage, next_index, rearranged
from headwise_torch._relevance.nodes import attach, refusing, unchanged
from headwise_torch._relevance.operation import TensorMap, no_rule_message, tensors_in
from headwise_torch._relevance.user_rules import RuleCall, apply_rule, lineage_under, true_gradient


class _Inner(NamedTuple):
    """A tensor that was made inside a function call. If it is an output, autograd will overwrite its `grad_fn`."""

    call: FunctionCall
    lineage: Lineage | None
    alias: Tensor | None  # it keeps the tensor's place in our graph
    version: int


class Liveness:
    """A lineage is kept on the tensor's autograd node, so that it follows writes in place and checkpoints.

    Attributes:
        call: the innermost function call that is running.
        in_reverse: whether a reverse pass is running, in which a checkpoint may run its block again.
    """

    def __init__(self, attention: str) -> None:
        self.call: FunctionCall | None = None
        self.in_reverse = False
        self._attention, self._key = attention, object()
        self._held, self._inner = TensorMap[Lineage](), TensorMap[_Inner]()

    def lineage(self, x: Tensor) -> Lineage | None:
        """None for a constant. If `x` came out of code that the rules did not see, its `grad_fn` is put right first."""
        if self._inner.entries and (inner := self._inner.get(x)) is not None and inner.call.frame is None:
            self._inner.pop(x)
            self._adopt_output(x, inner)
        if not x.requires_grad:
            return self._held.get(x)
        node = x.grad_fn
        if node is None:  # a reentrant checkpoint runs its block again on `x.detach().requires_grad_()`
            held = self._held.get(x)
            return held.detached_from if held and held.detached_from and self.in_reverse else held
        try:
            return node.metadata[self._key][x.output_nr]  # type: ignore[index,no-any-return]
        except KeyError:
            pass
        self.tag(x, lineage := self._adopt_unseen(x))
        return lineage

    def is_live(self, x: object) -> bool:
        return isinstance(x, Tensor) and (lineage := self.lineage(x)) is not None and not lineage.held

    def tag(self, x: Tensor, lineage: Lineage | None) -> None:
        node: Any = x.grad_fn
        if node is not None:
            node.metadata.setdefault(self._key, {})[x.output_nr] = lineage
        elif lineage is not None:
            lineage.held = True
            self._held.set(x, lineage)
        if self.call is not None:
            alias = attach(x.detach(), [x], unchanged) if node is not None and lineage and not lineage.held else None
            self._inner.set(x, _Inner(self.call, lineage, alias, _version(x)))

    def is_untagged(self, x: Tensor) -> bool:
        node: Any = x.grad_fn
        return node is not None and self._key not in node.metadata

    def was_made_inside(self, x: Tensor) -> bool:
        return self._inner.get(x) is not None

    def follow_stack(self, frame: FrameType | None) -> None:
        """Bring `call` up to date, for an operation that is called from `frame`."""
        new, running = calls_on_stack(frame, self.call)
        while self.call is not None and self.call is not running:
            self.call.frame, self.call = None, self.call.outer
        for call in new:
            if self.call is not None and self.call.rule is not None:
                break
            for x in tensors_in((*call.args, *call.kwargs.values())):
                self.lineage(x)
            call.outer, call.first_index, self.call = self.call, next_index(), call

    def _adopt_output(self, x: Tensor, inner: _Inner) -> None:
        call, lineage, node = inner.call, inner.lineage, x.grad_fn
        outer = call
        while outer.outer is not None and outer.outer.frame is None:
            outer = outer.outer  # x is the output of each, and has the node of the last to return
        operands = tensors_in((*call.args, *call.kwargs.values()))
        live, parents = [*filter(self.is_live, operands)], [each for each in map(self.lineage, operands) if each]
        if live and (call.rule is not None or call.is_quantized):
            lineage = lineage_under(call.rule or true_gradient, parents)

        if outer.is_checkpoint and outer.made(node) and outer.is_self_contained:
            if lineage is not None and not lineage.held:
                use_own_backward(x, outer.args, [*map(self.is_live, outer.args)])
        elif (
            live
            and call is outer
            and call.made(node)
            and (call.rule is true_gradient or (call.is_quantized and call.is_linear))
        ):
            use_own_backward(x, call.args, [*map(self.is_live, call.args)])
        elif live and call.rule is not None:
            flags = [*map(self.is_live, call.args)]
            apply_rule(
                call.rule, RuleCall(call.function, call.args, call.kwargs, flags, x, self._attention), self.is_live
            )
        elif live and not call.is_checkpoint and (call.is_opaque or (inner.lineage is None and node is not None)):
            lineage = Lineage(parents)
            refusing(x, live, call.refusal)
        elif inner.alias is not None and inner.version != _version(x) and x._base is not None:
            lineage = self._adopt_view(x)  # its base was written to afterwards
        elif inner.alias is not None:
            attach(x, [inner.alias], unchanged)
        self.tag(x, lineage)

    def _adopt_unseen(self, x: Tensor) -> Lineage | None:
        node: Any = x.grad_fn
        function = getattr(node, "_forward_cls", None)
        if x._base is not None and (self.lineage(x._base) is not None or function is CheckpointFunction):
            return self._adopt_view(x)
        if not self._reaches_a_live_value(node):
            return None
        name = f"the operation {node.name()}" if function is None else f"the autograd.Function {function.__name__}"
        advice = "The rules do not see TorchScript, C++ extensions, other threads, or code outside the Recording"
        message = no_rule_message(name, advice).replace(", run by ", ", whose result is used by ", 1)
        refusing(x, [x.detach().requires_grad_()], message)
        return Lineage()

    def _adopt_view(self, x: Tensor) -> Lineage | None:
        """A view has the values of its base, whatever backward the Function that returned it has."""
        base: Any = x._base
        if (source := self.lineage(base)) is None:
            return None
        if not source.held and isinstance(x.grad_fn, BackwardCFunction | None):
            attach(x, [_as_view_of(base, x)], unchanged)
        return rearranged(source)

    def _reaches_a_live_value(self, start: Any) -> bool:
        todo, seen = [start], set()
        while todo:
            for node, output_nr in todo.pop().next_functions:
                if node is None or (node, output_nr) in seen:
                    continue
                seen.add((node, output_nr))
                known = node.metadata.get(self._key, {})
                if output_nr in known:
                    if known[output_nr] is not None and not known[output_nr].held:
                        return True
                elif hasattr(node, "variable") and self.is_live(node.variable):
                    return True
                else:
                    todo.append(node)
        return False


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _as_view_of(base: Tensor, x: Tensor) -> Tensor:
    with torch.enable_grad():
        return base.as_strided(x.shape, x.stride(), x.storage_offset())
