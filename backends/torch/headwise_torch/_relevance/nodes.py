"""The autograd nodes that the rules are made of."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from headwise import ShapeError, UnsupportedRuleError

Backward = Callable[..., Sequence[Tensor | None]]  # (grad, *saved) -> a gradient for each input


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: tuple[Tensor, Backward, Sequence[Tensor], bool], *inputs: Tensor) -> Tensor:
        output, ctx.formula, saved, ctx.under_rules = box
        ctx.save_for_backward(*saved)
        return output  # autograd makes this node its grad_fn, whatever it had before

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # a checkpoint runs its block again here, and needs the rules for that
        if ctx.under_rules:
            return None, *ctx.formula(grad, *saved)
        with torch._C.DisableTorchFunction():
            return None, *ctx.formula(grad, *saved)


_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Node).apply  # without its Python half


def attach(
    output: Tensor,
    inputs: Sequence[Tensor],
    backward: Backward,
    saved: Sequence[Tensor] = (),
    *,
    under_rules: bool = False,
) -> Tensor:
    """Make `output`, in place, a function of `inputs` whose gradients are `backward(grad, *saved)`."""
    if not torch.is_grad_enabled():
        with torch.inference_mode(False), torch.enable_grad():
            return attach(output, inputs, backward, saved, under_rules=under_rules)
    return _apply((output, backward, [x.detach() for x in saved], under_rules), *inputs)


def unchanged(grad: Tensor) -> tuple[Tensor]:
    return (grad,)


def scaled(x: Tensor, share: float) -> Tensor:
    """`x`, whose gradient is multiplied by `share`. A hook would be lost if `x` were a view that is written to."""
    return x if share == 1 else attach(x.detach(), [x], lambda grad: (grad * share,))


def refusing(output: Tensor, inputs: Sequence[Tensor], message: str) -> Tensor:
    """The error waits for the reverse pass, since `output` may not lead to the score."""

    def refuse(grad: Tensor) -> NoReturn:
        raise UnsupportedRuleError(message)

    return attach(output, inputs, refuse)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


class Collector:
    """What the reverse pass that is running has met so far."""

    def __init__(self) -> None:
        self.gradients: dict[Hashable, Tensor] = {}
        self.rows: int | None = None
        self.absorbed: list[Tensor] = []

    def watch(self, key: Hashable, output: Tensor, source: Tensor, *, passes_on: bool) -> Tensor:
        def backward(grad: Tensor) -> tuple[Tensor | None]:
            self.gradients[key] = self.gradients[key] + grad if key in self.gradients else grad
            return (grad if passes_on else None,)

        return attach(output, [source], backward)

    def absorb(self, relevance: Tensor) -> None:
        """The first axis may hold more than the batch, as (N * H, L, L) and (N * L, experts) do."""
        assert self.rows is not None
        if self.rows > 1 and (not relevance.ndim or len(relevance) % self.rows):
            raise ShapeError(f"a softmax over the shape {tuple(relevance.shape)} does not split into {self.rows} rows")
        self.absorbed.append(relevance.reshape(self.rows, -1).sum(1))

    def counted(self, x: Tensor, share: float, weight: float) -> Tensor:
        """As `scaled`. The softmaxes' account gets `weight` times the relevance that arrives on `x`."""

        def backward(grad: Tensor, value: Tensor) -> tuple[Tensor]:
            if self.rows is not None:
                self.absorb((widened(grad) * value).masked_fill_(grad == 0, 0.0).mul_(weight))  # a mask holds -inf
            return (grad if share == 1 else grad * share,)

        return attach(x.detach(), [x], backward, [x])
