"""RMSNorm and LayerNorm over the last axis."""

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array


class NormOp(Op):
    """The scale is `offset + weight`. Relevance holds the standard deviation constant."""

    def __init__(self, eps: float, center: bool, offset: float = 0.0) -> None:
        self.eps, self.center, self.offset = eps, center, offset

    def forward(self, tape: Tape, x: Array, weight: Array, bias: Array | None) -> Array:
        self.scale, self.bias = tape.backend.widen(weight) + self.offset if self.offset else weight, bias
        y, self.inverse_std = tape.backend.norm(x, self.scale, bias, self.eps, self.center)
        if tape.keeps_everything:
            self.x, self.y = x, y
        return y

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend, (wants_x, wants_weight, wants_bias) = walk.backend, walk.wants
        return (
            backend.norm_backward(grad, self.x, self.scale, self.inverse_std, self.center) if wants_x else None,
            backend.norm_weight_backward(grad, self.x, self.inverse_std, self.center) if wants_weight else None,
            backend.sum_to(grad, grad.shape[-1:]) if wants_bias else None,
        )

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        return walk.backend.norm_modified_backward(grad, self.scale, self.inverse_std, self.center), None, None

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        if not self.center:  # each output is a multiple of one input
            return relevance, None, None
        backend, z = walk.backend, self.y
        x = backend.widen(self.x)
        if self.bias is not None and not walk.config.bias_in_denominator:
            z, _ = backend.norm(x, backend.widen(self.scale), None, self.eps, True)
        return x * self.modified_gradient(walk, walk.over(relevance, z))[0], None, None
