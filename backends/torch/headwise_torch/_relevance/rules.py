"""The rules of elementwise operations, sums and layout. Each returns the call's result and that result's lineage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headwise import UnsupportedRuleError
from headwise_torch._relevance.lineage import (
    Lineage,
    Nonlinearity,
    converted,
    elementwise,
    is_branch_of,
    rearranged,
    reduced,
)
from headwise_torch._relevance.nodes import attach, refusing, scaled, unchanged, widened
from headwise_torch._relevance.operation import Operation, ResidualSum, floats_in, no_rule_message

Result = tuple[Any, Lineage]
Rule = Callable[[Operation], Result]
_NEAR_ZERO = 1e-12  # f(x) / x is taken here in the place of 0


def unsupported(op: Operation, detail: str = "") -> Result:
    """A result that holds no float, such as a comparison's or a size, needs no rule."""
    op.make_out_of_place()
    result = op.run(Tensor.detach)
    outputs = floats_in(result)
    if outputs or result is None:
        message = no_rule_message(f"the operation {op.name}{detail}")
        if result is None:  # it has written to an operand, which no node could then stand for
            raise UnsupportedRuleError(message)
        for output in outputs:
            refusing(output, op.live, message)
    return result, Lineage(op.parents)


# Linear operations


def linear(op: Operation) -> Result:
    if any(isinstance(x, str) and x in ("prod", "multiply") for x in (*op.args, *op.kwargs.values())):
        return unsupported(op, " that reduces by a product")
    return op.run(), Lineage(op.parents)


@dataclass(frozen=True)
class Unary:
    """Linear in its first operand. Other tensors among the arguments give indices, a shape or a dtype."""

    describe: Callable[[Lineage], Lineage]

    def __call__(self, op: Operation) -> Result:
        source = op.lineages.get(id(op.operands("input")[0]))
        return op.run(), Lineage(op.parents) if source is None else self.describe(source)


layout, cast, reduction = Unary(rearranged), Unary(converted), Unary(reduced)


def copy(op: Operation) -> Result:
    _, source = op.operands("input", "other")
    return op.run(), elementwise([op.lineages[id(source)]]) if id(source) in op.lineages else Lineage(held=True)


def selection(op: Operation) -> Result:
    return op.run(), elementwise(op.parents)


def linear_in_first(op: Operation) -> Result:
    (x,) = op.operands("input")
    if len(op.live) > 1 or not op.is_live(x):
        return unsupported(op, " with more than its first operand computed from the input")
    return op.run(), elementwise(op.parents)


# Held values


def held(op: Operation) -> Result:
    lineage = elementwise(op.parents, Nonlinearity.ACTIVATION, held=True)
    return op.run(Tensor.detach), lineage


def detach(op: Operation) -> Result:
    (source,) = op.parents
    lineage = elementwise([source], held=True)
    lineage.detached_from = source
    return op.run(), lineage


def overwrite(op: Operation) -> Result:
    return op.run(), Lineage(op.parents, held=len(op.live) == op.is_live(op.target))


# Elementwise functions


def slope(op: Operation, nonlinearity: Nonlinearity = Nonlinearity.ACTIVATION) -> Result:
    """`f(x) / x`, the identity rule. It is left to the reverse pass, as the square in a norm never needs it."""
    op.operands("input")
    op.make_out_of_place()
    x, *others = op.live
    if others:
        return unsupported(op, " of two values that are computed from the input")
    position, func, kwargs, name = [*map(id, op.args)].index(id(x)), op.func, op.kwargs, op.name
    before, after = op.args[:position], op.args[position + 1 :]

    def f(value: Tensor) -> Any:
        return func(*before, value, *after, **kwargs)

    def backward(grad: Tensor, x: Tensor) -> tuple[Tensor]:
        if name == "silu":
            return (x.sigmoid().mul_(grad),)
        x = widened(x).masked_fill(x == 0, _NEAR_ZERO)
        y = f(x)
        ratio = y / x
        if nonlinearity is Nonlinearity.CLAMP:  # if 0 is out of range the ratio has a pole, so a bound is a constant
            ratio = torch.where(y == x, 1.0, ratio.masked_fill_(f(x.new_zeros([1] * x.ndim)) != 0, 0.0))
        return (ratio.mul_(grad),)

    return attach(f(x.detach()), [x], backward, [x]), elementwise(op.parents, nonlinearity)


def piecewise_linear(op: Operation) -> Result:
    """With its only kink at 0, the true gradient is `f(x) / x`."""
    result, lineage = linear_in_first(op)
    return result, elementwise([lineage], Nonlinearity.ACTIVATION)


def clamp(op: Operation) -> Result:
    (x,) = op.operands("input")
    if len(op.live) > 1 or not any(op.is_live(each) for each in (x, *op.args[1:])):
        return op.run(), elementwise(op.parents, Nonlinearity.CLAMP)
    return slope(op, Nonlinearity.CLAMP)


def extreme(op: Operation) -> Result:
    """`max` and `min` are a clamp with two tensors, and pooling with one."""
    return clamp(op) if isinstance(op.operands("input", "other")[1], Tensor) else reduction(op)


def power(op: Operation) -> Result:
    base, exponent = op.operands("input", "exponent")
    if op.is_live(exponent):
        return unsupported(op, " of two values that are computed from the input") if op.is_live(base) else held(op)
    return slope(op) if (exponent.min() if isinstance(exponent, Tensor) else exponent) >= 1 else held(op)


# Products and sums


def multiply(op: Operation) -> Result:
    a, b = op.operands("input", "other")
    first, second = op.lineages.get(id(a)), op.lineages.get(id(b))
    if first is None or second is None:
        return op.run(), elementwise(op.parents)
    if first.held or second.held:  # x * sigmoid(x) is an activation, and x * rsqrt(mean(x * x)) is not
        is_activation = first.root == second.root and a.shape == b.shape
        return op.run(), elementwise(op.parents, Nonlinearity.ACTIVATION if is_activation else Nonlinearity.NONE)

    if first.root == second.root:  # an activation that is written out, such as x * (1 + tanh(...))
        ranks: list[Any] = [(each.depth, each.shifted) for each in (first, second)]
        lineage = elementwise([first, second], Nonlinearity.ACTIVATION)
    else:
        ranks = [each.nonlinearity if op.context.attention == "cplrp" else 0 for each in (first, second)]
        lineage = Lineage([first, second])
    op.make_out_of_place()
    if ranks[0] == ranks[1]:
        return scaled(op.run(), 0.5), lineage
    gate = int(ranks[1] > ranks[0])
    op.args[gate] = op.args[gate].detach()
    return op.run(), lineage


def divide(op: Operation) -> Result:
    dividend, divisor = op.operands("input", "other")
    if op.kwargs.get("rounding_mode") is not None:
        return unsupported(op, " with a rounding mode")
    if not op.is_live(dividend):
        return held(op)
    source = op.lineages[id(dividend)]
    if not op.is_live(divisor):
        return op.run(), elementwise(op.parents)
    is_activation = source.root == op.lineages[id(divisor)].root and dividend.shape == divisor.shape
    lineage = elementwise([source], Nonlinearity.ACTIVATION if is_activation else Nonlinearity.NONE)
    lineage.parents = op.parents
    op.make_out_of_place()
    op.args[1] = op.args[1].detach()
    return op.run(), lineage


def subtract(op: Operation) -> Result:
    operands = op.operands("input", "other")
    return op.run(), elementwise(op.parents, shifted=not all(map(op.is_live, operands)))


def add(op: Operation) -> Result:
    a, b = op.operands("input", "other")
    both_live = op.is_live(a) and op.is_live(b)
    if not (op.context.residual_gamma and both_live and a.shape == b.shape):
        return op.run(), elementwise(op.parents, shifted=not both_live)
    lineages, sums = [op.lineages[id(a)], op.lineages[id(b)]], op.context.residual_sums
    earlier = [sums.get(a), sums.get(b)]
    for skip in (0, 1):
        if is_branch_of(lineages[1 - skip], lineages[skip]):
            return _residual_sum(op, skip, lineages[skip], None)
    for skip in (0, 1):  # (x + attention) + mlp is x + (attention + mlp)
        first = earlier[skip]
        if first and first.lineage is lineages[skip] and is_branch_of(lineages[1 - skip], first.skip_lineage):
            return _residual_sum(op, skip, first.skip_lineage, first)
    return subtract(op)


def _residual_sum(op: Operation, side: int, skip_lineage: Lineage, first: ResidualSum | None) -> Result:
    """A term counts `1 + gamma` times if it has the sum's sign (Berend et al. 2026)."""
    gamma, sums = op.context.residual_gamma, op.context.residual_sums
    sums.pop(op.args[side])  # or each sum would keep all those before it
    op.make_out_of_place()
    terms = [op.args[0], op.args[1] * op.kwargs["alpha"] if "alpha" in op.kwargs else op.args[1]]
    skip, branch = (terms[side], terms[1 - side]) if first is None else (first.skip, first.branch + terms[1 - side])
    a, b = widened(skip.detach()), widened(branch.detach())
    y = a + b
    sign, least = y.sign(), 1 / (1 + gamma)  # divided through, so that no gamma overflows
    weights = [torch.full_like(y, least).masked_fill_(z * sign > 0, 1.0) for z in (a, b)]
    weighted = weights[0] * a + weights[1] * b
    ratio = y / weighted.masked_fill_(weighted == 0, 1.0)
    factors = [weight.mul_(ratio).to(skip.dtype) for weight in weights]
    result = attach(op.run(Tensor.detach), [skip, branch], lambda grad, a, b: (grad * a, grad * b), factors)
    lineage = Lineage(op.parents)
    sums.set(result if op.target is None else op.target, ResidualSum(lineage, skip, skip_lineage, branch))
    return result, lineage


def written_out(formula: Callable[..., Tensor]) -> Rule:
    """For a fused operation: its own value, with the rules of the operations in `formula`."""

    def rule(op: Operation) -> Result:
        surrogate = op.under_rules(formula, *op.args, **op.kwargs)
        result = op.run(Tensor.detach)
        if surrogate.requires_grad:
            attach(result, [surrogate], unchanged)
        return result, Lineage(op.parents)

    return rule
