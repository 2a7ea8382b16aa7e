"""The mean over tokens."""

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array


class MeanOp(Op):
    """(N, L, width) -> (N, width)."""

    linear = True

    def forward(self, tape: Tape, x: Array) -> Array:
        backend, self.shape = tape.backend, tuple(x.shape)
        return backend.cast(backend.xp.mean(backend.widen(x), axis=1), x.dtype)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.broadcast_to(grad[:, None, :] / self.shape[1], self.shape),)
