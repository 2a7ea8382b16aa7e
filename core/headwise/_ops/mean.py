"""The mean over tokens."""

from headwise._tape import Op, Signals, Tape, Walk
from headwise.backend import Array


class MeanOp(Op):
    """(N, L, width) -> (N, width). Relevance follows the epsilon rule."""

    def forward(self, tape: Tape, x: Array) -> Array:
        backend, self.shape = tape.backend, tuple(x.shape)
        mean = backend.cast(backend.xp.mean(backend.widen(x), axis=1), x.dtype)
        if tape.keeps_everything:
            self.x, self.mean = x, mean
        return mean

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.broadcast_to(grad[:, None, :] / self.shape[1], self.shape),)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        return (walk.backend.widen(self.x) * self.gradient(walk, walk.over(relevance, self.mean))[0],)
