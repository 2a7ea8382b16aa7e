"""`x W^T + b`, and its four relevance rules (Montavon et al. 2019, in the signed forms that zennit defines)."""

from collections.abc import Sequence

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array, Backend


class LinearOp(Op):
    """Takes x (..., in), a weight (out, in) and a bias or None."""

    linear = True

    def forward(self, tape: Tape, x: Array, weight: Array, bias: Array | None) -> Array:
        y = tape.backend.linear(x, weight, bias)
        self.weight, self.bias = weight, bias
        if tape.keeps_everything:
            self.x, self.y = x, y
        return y

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend, (wants_x, wants_weight, wants_bias) = walk.backend, walk.wants
        return (
            backend.linear_backward(grad, self.weight) if wants_x else None,
            backend.linear_weight_backward(grad, self.x) if wants_weight else None,
            backend.sum_to(grad, grad.shape[-1:]) if wants_bias else None,
        )

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        backend, config = walk.backend, walk.config
        bias = self.bias if config.bias_in_denominator else None
        x = backend.widen(self.x)
        if config.rule == "epsilon":
            z = self.y if bias is self.bias else backend.linear(x, backend.widen(self.weight), None)
            return x * backend.linear_backward(walk.over(relevance, z), self.weight), None, None
        rules = _SignedRules(walk, x, backend.widen(self.weight), None if bias is None else backend.widen(bias))
        return getattr(rules, config.rule)(relevance), None, None


class FusedLinearOp(Op):
    """Several linear layers on one input, with constant weights. It serves the gradient form of relevance alone."""

    def __init__(self, weights: Sequence[Array], biases: Sequence[Array | None]) -> None:
        self.weights, self.biases = weights, biases

    def forward(self, tape: Tape, x: Array) -> tuple[Array, ...]:
        return tuple(tape.backend.fused_linear(x, self.weights, self.biases))

    def modified_gradient(self, walk: Walk, *grads: Array | None) -> Signals:
        reached = [index for index, grad in enumerate(grads) if grad is not None]
        return (walk.backend.fused_linear_backward([grads[i] for i in reached], [self.weights[i] for i in reached]),)


def gamma_signal(
    backend: Backend, gamma: float, x: Array, weight: Array, bias: Array, z: Array, relevance: Array, epsilon: float
) -> Array:
    """What x is multiplied by under the gamma rule, which counts a term t `1 + gamma` times if it has the sign of z.

    Since `max(t, 0) = (t + |t|) / 2`, the weighted sum is `(1 + gamma / 2) z + sign(z) (gamma / 2) (|x| |W|^T + |b|)`.
    That takes three products in all, and is never nearer to zero than z is, so `epsilon` may be 0.
    """
    xp, size = backend.xp, backend.xp.abs(backend.widen(weight))
    terms = backend.linear(xp.abs(x), size, None if bias is None else xp.abs(backend.widen(bias)))
    extra = gamma / 2 / (1 + gamma / 2)  # divided through by 1 + gamma / 2, so that no gamma overflows
    share = relevance * xp.sign(z) / xp.where(z == 0, 1.0, xp.abs(z) + extra * terms + epsilon)
    favoured = xp.sign(x) * backend.linear_backward(share * xp.sign(z), size)
    return backend.linear_backward(share, weight) + extra * favoured


class _SignedRules:
    """The rules that weigh contributions by their sign. Each method is named after its rule."""

    def __init__(self, walk: Walk, x: Array, weight: Array, bias: Array | None) -> None:
        self.walk, self.x, self.weight = walk, x, weight
        self.bias = walk.backend.zeros(weight.shape[:1], weight.dtype) if bias is None else bias

    def gamma(self, relevance: Array) -> Array:
        """Contributions that have the sign of their output count `1 + gamma` times."""
        backend, epsilon = self.walk.backend, self.walk.config.epsilon / (1 + self.walk.config.gamma / 2)
        operands, z = (self.x, self.weight, self.bias), backend.linear(self.x, self.weight, self.bias)
        return self.x * gamma_signal(backend, self.walk.config.gamma, *operands, z, relevance, epsilon)

    def alpha_beta(self, relevance: Array) -> Array:
        """Positive contributions share `alpha` times the relevance, and negative ones `-beta` times."""
        (x_pos, x_neg), (w_pos, w_neg), (b_pos, b_neg) = map(self._parts, (self.x, self.weight, self.bias))
        positive = self._share(relevance, b_pos, (x_pos, w_pos), (x_neg, w_neg))
        negative = self._share(relevance, b_neg, (x_pos, w_neg), (x_neg, w_pos))
        return self.walk.config.alpha * positive - self.walk.config.beta * negative

    def zbox(self, relevance: Array) -> Array:
        """A contribution counts from the least that it could be inside [low, high]. The bias cancels."""
        config, (w_pos, w_neg) = self.walk.config, self._parts(self.weight)
        return self._share(relevance, None, (self.x - config.low, w_pos), (self.x - config.high, w_neg))

    def _share(self, relevance: Array, bias: Array | None, *terms: tuple[Array, Array]) -> Array:
        """The epsilon rule on a sum of (input, weight) products."""
        backend = self.walk.backend
        z = sum(backend.linear(x, weight, None) for x, weight in terms)
        signal = self.walk.over(relevance, z if bias is None else z + bias)
        return sum(x * backend.linear_backward(signal, weight) for x, weight in terms)

    def _parts(self, a: Array) -> tuple[Array, Array]:
        where = self.walk.backend.xp.where
        return where(a < 0, 0.0, a), where(a > 0, 0.0, a)
