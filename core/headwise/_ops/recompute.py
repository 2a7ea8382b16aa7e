"""Trades time for memory."""

from collections.abc import Callable

from headwise._tape import Keep, Op, Signals, Tape, Value, Walk
from headwise.backend import Array


class RecomputeOp(Op):
    """Keeps only the input of a piece of wiring, and runs it again on the way back. It serves the gradient form."""

    def __init__(self, wiring: Callable[[Tape, Value], Value]) -> None:
        self.wiring = wiring

    def forward(self, tape: Tape, x: Array) -> Array:
        self.x, self.observer, self.scope = x, tape.observer, tape.scope
        return self.wiring(Tape(tape.backend, Keep.NOTHING, self.observer, self.scope), Value(x)).data

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        tape = Tape(walk.backend, Keep.MODIFIED_GRADIENT, self.observer, self.scope)
        x = tape.input(self.x)
        return tuple(tape.reverse(walk.kind, [(self.wiring(tape, x), grad)], [x], walk.config).signals)
