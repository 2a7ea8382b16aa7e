"""From a projection to the logarithm of a decay, in float32 or better. Gates are constants to relevance."""

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array
from headwise.backend._arrays import ArrayLibrary
from headwise.backend._formulas.activations import sigmoid


class SigmoidDecayOp(Op):
    """`log(sigmoid(z))`."""

    def forward(self, tape: Tape, z: Array) -> Array:
        self.z = z
        return -_softplus(tape.backend, -tape.backend.widen(z))

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend = walk.backend
        return (backend.cast(grad * sigmoid(backend, -backend.widen(self.z)), self.z.dtype),)


class SoftplusDecayOp(Op):
    """`-exp(log_rate) * softplus(z + step_bias)`, as in Mamba-2. The last axis of z counts the heads."""

    def forward(self, tape: Tape, z: Array, log_rate: Array, step_bias: Array) -> Array:
        backend = tape.backend
        self.dtype, self.step = z.dtype, backend.widen(z) + backend.widen(step_bias)
        self.rate = backend.xp.exp(backend.widen(log_rate))
        self.log_alpha = -self.rate * _softplus(backend, self.step)
        return self.log_alpha

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend = walk.backend
        d_z = -grad * self.rate * sigmoid(backend, self.step)
        per_head = (backend.sum_to(d, self.rate.shape) for d in (grad * self.log_alpha, d_z))
        return tuple(backend.cast(d, self.dtype) for d in (d_z, *per_head))


def _softplus(backend: ArrayLibrary, x: Array) -> Array:
    xp = backend.xp
    return xp.where(x < 0, 0.0, x) + xp.log1p(xp.exp(-xp.abs(x)))  # cannot overflow
