"""The rotation of RoPE."""

from headwise._tape import Op, Signals, Tape, Walk
from headwise.backend import Array


class RopeOp(Op):
    def __init__(self, cos: Array, sin: Array, interleaved: bool) -> None:
        self.turn = (cos, sin, interleaved)

    def forward(self, tape: Tape, x: Array) -> Array:
        y = tape.backend.rope(x, *self.turn)
        if tape.keeps_everything:
            self.x, self.y = x, y
        return y

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.rope_backward(grad, *self.turn),)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        backend = walk.backend
        return (backend.widen(self.x) * backend.rope_backward(walk.over(relevance, self.y), *self.turn),)
