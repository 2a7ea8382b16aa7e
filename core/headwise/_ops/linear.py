"""`x W^T + b`, and its four relevance rules (Montavon et al. 2019, in the signed forms that zennit defines)."""

from headwise._tape import Op, Signals, Tape, Walk
from headwise.backend import Array


class LinearOp(Op):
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


class _SignedRules:
    """The rules that weigh contributions by their sign. Each method is named after its rule."""

    def __init__(self, walk: Walk, x: Array, weight: Array, bias: Array | None) -> None:
        self.walk, self.x, self.weight = walk, x, weight
        self.bias = walk.backend.zeros(weight.shape[:1], weight.dtype) if bias is None else bias

    def gamma(self, relevance: Array) -> Array:
        """Contributions that have the sign of their output count `1 + gamma` times."""
        backend, gamma = self.walk.backend, self.walk.config.gamma
        (x_pos, x_neg), (b_pos, b_neg) = self._parts(self.x), self._parts(self.bias)
        raised, lowered = (self.weight + gamma * part for part in self._parts(self.weight))
        z = backend.linear(self.x, self.weight, self.bias)
        on_positive, on_negative = backend.xp.where(z > 0, relevance, 0.0), backend.xp.where(z < 0, relevance, 0.0)
        positive = self._share(on_positive, self.bias + gamma * b_pos, (x_pos, raised), (x_neg, lowered))
        return positive + self._share(on_negative, self.bias + gamma * b_neg, (x_pos, lowered), (x_neg, raised))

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
