"""The gamma rule (Montavon et al. 2019) in gradient form, for the linear layers of vision models.

Under the epsilon rule, a picture's relevance drowns in large terms that cancel. The gamma rule counts a term
`1 + gamma` times if it has the sign of its output z. Since `max(t, 0) = (t + |t|) / 2`, the weighted sum is

    (1 + gamma / 2) z + sign(z) (gamma / 2) (|x| |W|^T + |b|)

which is never nearer to zero than z is. So it needs no stabiliser, and three matrix products in all.
"""

from headwise import Linear, Module
from headwise._ops.linear import LinearOp
from headwise._tape import Signals, Tape, Value, Walk
from headwise.backend import Array


class _GammaLinearOp(LinearOp):
    def forward(self, tape: Tape, x: Array, weight: Array, bias: Array | None) -> Array:
        self.x, self.y = x, super().forward(tape, x, weight, bias)
        return self.y

    def modified_gradient(self, walk: Walk, *signals: Array) -> Signals:
        if walk.config.rule != "gamma":
            return super().modified_gradient(walk, *signals)
        backend, xp, half = walk.backend, walk.backend.xp, walk.config.gamma / 2
        x, z, size = backend.widen(self.x), backend.widen(self.y), xp.abs(backend.widen(self.weight))
        terms = backend.linear(xp.abs(x), size, None if self.bias is None else xp.abs(backend.widen(self.bias)))
        # Divided through by 1 + gamma / 2, so that no gamma overflows.
        extra = half / (1 + half)
        share = signals[0] * xp.abs(z) / xp.where(z == 0, 1.0, xp.abs(z) + extra * terms)
        favoured = xp.sign(x) * backend.linear_backward(share * xp.sign(z), size)
        return backend.linear_backward(share, self.weight) + extra * favoured, None, None


class _GammaLinear(Linear):
    """Keeps its input and output, which the epsilon rule in gradient form has no use for."""

    def _wire(self, tape: Tape, x: Value) -> Value:
        return tape.apply("", _GammaLinearOp(), x, tape.parameter(self.weight), tape.parameter(self.bias))


def allow_gamma(network: Module) -> None:
    """Put a layer that has the rule, with the same parameters, in the place of each `Linear` in `network`."""
    for _, owner in network.named_modules():
        for name, old in list(vars(owner).items()):
            if type(old) is Linear:
                new = _GammaLinear(1, 1, init="zeros", device=old.backend, dtype=old.dtype)
                vars(new).update(vars(old))
                setattr(owner, name, new)
