"""The rotation of RoPE."""

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array


class RopeOp(Op):
    linear = True

    def __init__(self, cos: Array, sin: Array, interleaved: bool) -> None:
        self.turn = (cos, sin, interleaved)

    def forward(self, tape: Tape, x: Array) -> Array:
        return tape.backend.rope(x, *self.turn)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.rope_backward(grad, *self.turn),)
