"""Sums, activations and gates."""

from headwise._tape import Op, Signals, Tape, Walk
from headwise.backend import Array


class AddOp(Op):
    """`a + b`, with broadcasting. Relevance follows the epsilon rule."""

    def forward(self, tape: Tape, a: Array, b: Array) -> Array:
        total = a + b
        self.shapes = (a.shape, b.shape)
        if tape.keeps_everything:
            self.terms, self.total = (a, b), total
        return total

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        pairs = zip(self.shapes, walk.wants, strict=True)
        return tuple(walk.backend.sum_to(grad, shape) if wanted else None for shape, wanted in pairs)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        pairs = zip(self.terms, self.gradient(walk, walk.over(relevance, self.total)), strict=True)
        return tuple(None if signal is None else walk.backend.widen(term) * signal for term, signal in pairs)


class ActivationOp(Op):
    """`f(x)`. Relevance follows the identity rule."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def forward(self, tape: Tape, x: Array) -> Array:
        self.x = x
        return tape.backend.activation(x, self.kind)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.activation_backward(grad, self.x, self.kind, False),)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.activation_backward(grad, self.x, self.kind, True),)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        return (relevance,)


class GateOp(Op):
    """`f(gate) * up`. Each factor gets half of the relevance; under CP-LRP `up` gets it all."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def forward(self, tape: Tape, gate: Array, up: Array) -> Array:
        self.gate, self.up = gate, up
        return tape.backend.gated_activation(gate, up, self.kind)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return walk.backend.gated_activation_backward(grad, self.gate, self.up, self.kind, False)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        if walk.holds_gates:
            return None, walk.backend.gated_activation(walk.backend.widen(self.gate), grad, self.kind)
        return walk.backend.gated_activation_backward(grad, self.gate, self.up, self.kind, True)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        return (None, relevance) if walk.holds_gates else (relevance * 0.5,) * 2
