"""Softmax over the last axis, as an operation of its own."""

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array
from headwise.backend._formulas.attention import softmax, softmax_backward, softmax_relevance


class SoftmaxOp(Op):
    def forward(self, tape: Tape, x: Array) -> Array:
        self.x, self.s = x, softmax(tape.backend, tape.backend.widen(x))
        return tape.backend.cast(self.s, x.dtype)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend = walk.backend
        return (backend.cast(softmax_backward(backend, backend.widen(grad), self.s), grad.dtype),)

    modified_gradient = gradient  # Eq. 13 is the input times the true gradient

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        return (softmax_relevance(walk.backend, relevance, walk.backend.widen(self.x), self.s),)
