"""The rules of matmuls, convolutions, norms, softmax and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headwise import UnsupportedRuleError
from headwise_torch._relevance.lineage import Lineage, elementwise
from headwise_torch._relevance.nodes import attach, scaled, unchanged, widened
from headwise_torch._relevance.operation import Operation, map_tensors, no_rule_message, running_modules
from headwise_torch._relevance.rules import Result, held, linear_in_first, unsupported

# Products


def product(op: Operation) -> Result:
    """The live factors share equally."""
    lineage, count = Lineage(op.parents, mixes=True), len(op.live)
    return op.run(None if count == 1 else lambda x: scaled(x, 1 / count)), lineage


def matmul(op: Operation) -> Result:
    _, weight = op.operands("input", "mat2" if op.name == "mm" else "other")
    if id(weight) not in op.lineages and weight.ndim == 2 and (gamma := op.context.layer_gamma()):
        return _gamma_rule(op, gamma)
    return product(op)


def add_matmul(op: Operation) -> Result:
    op.operands("input", *(("mat1", "mat2") if op.name == "addmm" else ("batch1", "batch2")))
    return _affine(op, 1, 2)


def layer(op: Operation) -> Result:
    """A linear layer or a convolution."""
    x, weight = op.operands("input", "weight")
    if op.name == "linear" and _is_quantized(weight) and len(op.live) == 1 and op.is_live(x):
        exact = type(weight).dequantize is not Tensor.dequantize and getattr(weight, "act_pre_scale", None) is None
        return quantized_matmul(op, weight.dequantize if exact else None)
    return _affine(op, 0, 1)


def _affine(op: Operation, x: int, weight: int) -> Result:
    """`x` and `weight` are the positions of the two factors. A live term that is added to their product is linear."""
    lineage = Lineage(op.parents, mixes=True)
    if op.is_live(op.args[weight]) and op.is_live(op.args[x]):
        op.make_out_of_place()
        op.args[x], op.args[weight] = scaled(op.args[x], 0.5), scaled(op.args[weight], 0.5)
    elif (gamma := op.context.layer_gamma()) and op.is_live(op.args[x]) and len(op.lineages) == 1:
        return _gamma_rule(op, gamma)
    return op.run(), lineage


def _gamma_rule(op: Operation, gamma: float) -> Result:
    """As `headwise.ops.Gamma`: with `max(t, 0) = (t + |t|) / 2`, one more run on absolute values is all it takes."""
    op.make_out_of_place()
    (x,), z, func, extra = op.live, op.run(), op.func, gamma / (2 + gamma)
    constants = map_tensors(lambda each: _INPUT if each is x else each, op.args, op.kwargs)

    def backward(grad: Tensor, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
            leaf = widened(x).detach().requires_grad_()
            args, kwargs = map_tensors(lambda each: (leaf if each is _INPUT else widened(each)).abs(), *constants)
            terms = func(*args, **kwargs)
        size = widened(z).abs()
        share = grad * size / (size + extra * terms).masked_fill_(z == 0, 1.0)
        return share, torch.autograd.grad(terms, leaf, share * z.sign() * extra)[0]

    return attach(z.detach().clone(), [z, x], backward, [x, z]), Lineage(op.parents, mixes=True)


_INPUT = torch.empty(0)  # stands for the live operand, which only autograd may hold, or a checkpoint could not drop it


def _is_quantized(weight: Tensor) -> bool:
    kind = type(weight)
    return kind is not Tensor and (kind.dequantize is not Tensor.dequantize or kind.__module__.startswith("torchao"))


def quantized_matmul(op: Operation, dequantize: Callable[[], Tensor] | None = None) -> Result:
    """Linear in its first operand. The weight is dequantized on the way back, so only one is held at a time.

    Autograd would save each dequantized weight, and has no gradient for an input that is quantized too.
    """
    x, func, (_, *rest), kwargs = op.args[0], op.func, op.args, op.kwargs
    width, dtype, gamma, result = x.shape[-1], x.dtype, op.context.layer_gamma(), op.run(Tensor.detach)
    device = x.device

    def weight_and_bias() -> tuple[Tensor, Tensor]:
        with torch._C._EnableTorchFunction():  # the weight's class may be what makes the call work
            bias = func(torch.zeros(1, width, dtype=dtype, device=device), *rest, **kwargs)
            if dequantize is not None:
                return dequantize().to(dtype), bias[0]
            return (func(torch.eye(width, dtype=dtype, device=device), *rest, **kwargs) - bias).T, bias[0]

    if not gamma:
        attach(result, [x], lambda grad: (grad.to(dtype) @ weight_and_bias()[0],))
        return result, Lineage(op.parents, mixes=True)
    op.func, op.args, op.kwargs = torch.nn.functional.linear, [x, *weight_and_bias()], {}
    surrogate, lineage = _gamma_rule(op, gamma)
    return attach(result, [surrogate], unchanged), lineage


# Norms


def layer_norm(op: Operation) -> Result:
    center = op.name == "layer_norm"
    x, shape, weight, *_, eps = op.operands("input", "normalized_shape", "weight", *["bias"] * center, "eps")
    if eps is None:
        eps = 1e-5 if center else torch.finfo(widened(x[..., :0]).dtype).eps
    return _norm(op, x, (*x.shape[: x.ndim - len(shape)], -1), (-1,), weight, eps, center)


def group_norm(op: Operation) -> Result:
    x, groups, weight, _, eps = op.operands("input", "num_groups", "weight", "bias", "eps")
    return _norm(op, x, (len(x), groups, -1), (2,), _by_channel(weight, x), 1e-5 if eps is None else eps, True)


def batch_norm(op: Operation) -> Result:
    """`instance_norm` too, which takes the same arguments."""
    own = "training" if op.name == "batch_norm" else "use_input_stats"
    x, weight, _, running_mean, _, own_statistics, _, eps = op.operands(
        "input", "weight", "bias", "running_mean", "running_var", own, "momentum", "eps"
    )
    if not own_statistics:
        return linear_in_first(op)
    if running_mean is not None:
        count = getattr(next(running_modules(), None), "num_batches_tracked", None)
        if count is not None and op.name == "batch_norm":
            count -= 1  # the module has just counted this batch
        advice = "It would change the running statistics: call model.eval()"
        raise UnsupportedRuleError(no_rule_message(f"the operation {op.name} in training mode", advice))
    axes = (0, 2) if op.name == "batch_norm" else (2,)
    return _norm(op, x, (*x.shape[:2], -1), axes, _by_channel(weight, x), eps, True)


def _by_channel(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.reshape(-1, *[1] * (x.ndim - 2))


def _norm(
    op: Operation,
    x: Tensor,
    grouped: tuple[int, ...],
    axes: tuple[int, ...],
    weight: Tensor | None,
    eps: float,
    center: bool,
) -> Result:
    """The standard deviation is held. It is taken over `axes` of x in the shape `grouped`."""
    if len(op.live) > 1 or not op.is_live(x):
        return unsupported(op, " with a weight or a bias that is computed from the input")
    wide = widened(x.detach()).reshape(grouped)
    wide = wide - wide.mean(axes, keepdim=True) if center else wide
    inverse_std = wide.square().mean(axes, keepdim=True).add_(eps).rsqrt_()

    def backward(grad: Tensor, inverse_std: Tensor, *weights: Tensor) -> tuple[Tensor]:
        signal = (widened(grad) * weights[0] if weights else widened(grad)).reshape(grouped) * inverse_std
        return ((signal.sub_(signal.mean(axes, keepdim=True)) if center else signal).reshape(grad.shape),)

    saved = [inverse_std] if weight is None else [inverse_std, weight]
    return attach(op.run(Tensor.detach), [x], backward, saved), Lineage(op.parents, copy_of=op.lineages[id(x)])


# Softmax and attention


def softmax(op: Operation) -> Result:
    if op.context.attention == "cplrp":
        return held(op)
    _, dim = op.operands("input", "dim")
    dim, weights, collector = op.kwargs.get("axis") if dim is None else dim, op.run(), op.context.collector

    def backward(grad: Tensor, weights: Tensor) -> tuple[Tensor]:
        if collector.rows is not None:  # the scores' gradients add up to 0, so log(weights) can stand for the scores
            arriving = widened(grad) * weights
            collector.absorb(arriving - torch.xlogy(arriving - weights * arriving.sum(dim, keepdim=True), weights))
        return (grad,)

    return attach(weights.detach(), [weights], backward, [weights]), Lineage(op.parents)


def log_softmax(op: Operation) -> Result:
    """`logsumexp` and cross-entropy too. CP-LRP holds the normalizer."""
    if op.context.attention == "attnlrp":
        collector = op.context.collector
        result = op.run(lambda x: collector.counted(x, 1, -1))
        return collector.counted(result, 1, 1), Lineage(op.parents)
    if op.name == "cross_entropy_loss":
        return unsupported(op, " under CP-LRP")
    if op.name == "logsumexp":
        return held(op)
    return attach(op.run(Tensor.detach), op.live, unchanged), elementwise(op.parents, shifted=True)


def fused_attention(op: Operation) -> Result:
    """The shares that `softmax(q @ k.mT + bias) @ v` gets from the rules of its parts: 1/4, 1/4 and 1/2 if all live."""
    names, collector = ("query", "key", "value", "attn_mask"), op.context.collector
    q, k, v, bias = map(op.is_live, op.operands(*names))
    lineage = Lineage(op.parents, mixes=True)
    if op.context.attention == "cplrp":
        for position in [position for position, live in ((0, q), (1, k), (3, bias)) if live]:
            op.args[position] = op.args[position].detach()
        return op.run(), lineage
    if not (q or k or bias):
        return op.run(), lineage
    to_scores = 0.5 if v else 1.0
    to_each = to_scores / 2 if q and k else to_scores
    for position, live, share in ((0, q, to_each), (1, k, to_each), (3, bias, to_scores)):
        if live:
            op.args[position] = collector.counted(op.args[position], share, -share)
    if v:
        op.args[2] = scaled(op.args[2], 0.5)
    return collector.counted(op.run(), 1, to_scores), lineage


def gated_linear_unit(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = torch.broadcast_tensors(x1, x2)  # type: ignore[no-untyped-call]
    x1, x2 = (torch.nn.functional.normalize(x, dim=dim, eps=eps) for x in (x1, x2))
    return (x1 * x2).sum(dim)
