"""A point on the tape at which the relevance that passes is handed to a listener."""

from collections.abc import Callable

from headwise.backend import Array, Backend
from headwise.ops import MarkOp, Pass, Signals, Tape, Value, Walk


def relevance_on(walk: Walk, signal: Array, value: Array) -> Array:
    """From whichever kind of signal the pass carries."""
    return signal if walk.kind is Pass.RELEVANCE else walk.backend.widen(signal) * walk.backend.widen(value)


def tap(tape: Tape, x: Value, listener: Callable[[Backend, Array], None], *, stops: bool = False) -> Value:
    """`x`, with a tap after it. If it `stops`, nothing travels back past it."""
    return tape.apply(None, _TapOp(listener, stops), x) if tape.recording else x


class _TapOp(MarkOp):
    def __init__(self, listener: Callable[[Backend, Array], None], stops: bool) -> None:
        self._listener, self._stops = listener, stops

    def forward(self, tape: Tape, x: Array) -> Array:
        self._x = x
        return x

    def gradient(self, walk: Walk, signal: Array) -> Signals:
        self._listener(walk.backend, relevance_on(walk, signal, self._x))
        return (None if self._stops else signal,)

    modified_gradient = relevance = gradient
