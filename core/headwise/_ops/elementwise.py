"""Sums, products, activations and gates."""

from headwise._checks import one_of
from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array
from headwise.backend._formulas.activations import ACTIVATIONS


class AddOp(Op):
    """`a + b`, with broadcasting. It is a residual sum if one of the two was computed from the other."""

    linear = _is_sum = True

    def forward(self, tape: Tape, a: Array, b: Array) -> Array:
        self.shapes = (a.shape, b.shape)
        if tape.keeps_sums:
            self.terms = a, b
        return a + b

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        """The residual rule: a term counts `1 + gamma` times if it has the sum's sign.

        Divided through, the weights are `1 + k` and `1 - k`, and the weighted sum's size is `|y| + k (|a| + |b|)`. That
        needs no comparison and few new arrays, which are what such a short formula spends its time on.
        """
        if not (gamma := walk.residual_gamma):
            return self.gradient(walk, grad)
        backend, (a, b) = walk.backend, map(walk.backend.widen, self.terms)
        xp, total, k = backend.xp, a + b, gamma / (2 + gamma)
        signal, weighted, shift = xp.abs(total), xp.abs(xp.broadcast_to(a, total.shape)), xp.sign(total)
        weighted += xp.abs(b)
        weighted *= k
        weighted += signal
        weighted += float(xp.finfo(total.dtype).smallest_normal)  # for a = b = 0
        signal /= weighted
        signal *= grad
        shift *= k
        shift *= signal

        def signal_of(term: Array) -> Array:
            own = xp.sign(xp.broadcast_to(term, total.shape))
            own *= shift
            own += signal
            return backend.sum_to(own, term.shape)

        return signal_of(a), signal_of(b)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        pairs = zip(self.shapes, walk.wants, strict=True)
        return tuple(walk.backend.sum_to(grad, shape) if wanted else None for shape, wanted in pairs)


class MultiplyOp(Op):
    """`a * b`, with broadcasting. Each factor gets half of the relevance, unless b is a weight, a constant or a gate.

    With `holds_second`, and always under CP-LRP, a gets it all.
    """

    def __init__(self, *, holds_second: bool) -> None:
        self.holds_second = holds_second

    def forward(self, tape: Tape, a: Array, b: Array) -> Array:
        self.a, self.b = a, b
        return a * b

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        triples = zip((self.a, self.b), (self.b, self.a), walk.wants, strict=True)
        return tuple(walk.backend.sum_to(grad * other, own.shape) if wanted else None for own, other, wanted in triples)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        holds = self.holds_second or walk.holds_gates
        return (self.gradient(walk, grad)[0], None) if holds else self.gradient(walk, grad * 0.5)


class ActivationOp(Op):
    """`f(x)`. Relevance follows the identity rule."""

    def __init__(self, kind: str) -> None:
        self.kind = one_of("kind", kind, ACTIVATIONS)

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
    """`f(gate) * up`. Each factor gets half of the relevance; under CP-LRP `up` gets it all.

    A sigmoid gate is always held constant. Its half would be divided by `gate`, and `sigmoid(x) / x` has a pole at 0.
    """

    def __init__(self, kind: str) -> None:
        self.kind = one_of("kind", kind, ACTIVATIONS)

    def forward(self, tape: Tape, gate: Array, up: Array) -> Array:
        self.gate, self.up = gate, up
        return tape.backend.gated_activation(gate, up, self.kind)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return walk.backend.gated_activation_backward(grad, self.gate, self.up, self.kind, False)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        if self._is_held(walk):
            return None, walk.backend.gated_activation(walk.backend.widen(self.gate), grad, self.kind)
        return walk.backend.gated_activation_backward(grad, self.gate, self.up, self.kind, True)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        return (None, relevance) if self._is_held(walk) else (relevance * 0.5,) * 2

    def _is_held(self, walk: Walk) -> bool:
        return walk.holds_gates or self.kind == "sigmoid"
