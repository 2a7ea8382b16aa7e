"""The primitives of an expert layer. A choice of experts is a constant in every reverse pass.

Shapes: T tokens, E experts, K of them chosen for each token, width D.
"""

import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array, Backend
from headwise.ops import LayoutOp, Op, Pass, Signals, Tape, Walk

_LEAST_TOTAL = 1e-20  # what DeepSeek adds to the normaliser


class Assignment:
    """Which tokens go to which experts, from the choice (T, K). Each of its T * K pairs is a row of one expert."""

    def __init__(self, backend: Backend, chosen: NDArray[np.int64]) -> None:
        self.backend, self.shape = backend, chosen.shape
        order = np.argsort(chosen, axis=None, kind="stable")
        experts, counts = np.unique(chosen, return_counts=True)
        self.experts: list[int] = experts.tolist()  # those that have a token
        self._bounds = [0, *np.cumsum(counts).tolist()]
        self.chosen, self.tokens, self.pairs, self._rows = (
            backend.from_numpy(index, "int64") for index in (chosen, order // chosen.shape[1], order, np.argsort(order))
        )

    def by_expert(self, source: Array, index: Array) -> tuple[Array, ...]:
        """Each expert's rows of `source`, which `tokens` or `pairs` indexes."""
        spans = zip(self._bounds, self._bounds[1:], strict=False)
        return tuple(self.backend.xp.take(source, index[start:stop], axis=0) for start, stop in spans)

    def by_token(self, parts: tuple[Array, ...]) -> Array:
        """The experts' rows as (T, K, D), in float32 or better."""
        xp = self.backend.xp
        return self.backend.widen(xp.reshape(xp.take(xp.concat(list(parts)), self._rows, axis=0), (*self.shape, -1)))


class WidenOp(LayoutOp):
    """To float32 or better."""

    def forward(self, tape: Tape, x: Array) -> Array:
        self.dtype = x.dtype
        return tape.backend.widen(x)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.cast(grad, self.dtype) if walk.kind is Pass.GRADIENT else grad,)


class RoutingWeightsOp(Op):
    """Scores (T, E) -> `scale` times the chosen ones (T, K), over their sum if `normalize`.

    Relevance holds that sum constant, so each weight is a multiple of one score and hands it all that it has.
    """

    def __init__(self, assignment: Assignment, normalize: bool, scale: float) -> None:
        self.chosen, self.normalize, self.scale = assignment.chosen, normalize, scale

    def forward(self, tape: Tape, scores: Array) -> Array:
        xp, self.count = tape.backend.xp, scores.shape[1]
        picked = xp.take_along_axis(scores, self.chosen, axis=1)
        self.total = xp.sum(picked, axis=1, keepdims=True) + _LEAST_TOTAL if self.normalize else 1.0
        self.shares = picked / self.total
        return self.shares * self.scale

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        if self.normalize:
            grad = grad - walk.backend.xp.sum(grad * self.shares, axis=1, keepdims=True)
        return self.modified_gradient(walk, grad)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        return self.relevance(walk, grad * self.scale / self.total)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        xp, is_chosen = walk.backend.xp, self.chosen[..., None] == walk.backend.arange(0, self.count)
        return (xp.sum(xp.where(is_chosen, relevance[..., None], 0.0), axis=1),)


class DispatchOp(LayoutOp):
    """(T, D) -> the input of each expert that has a token."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment

    def forward(self, tape: Tape, x: Array) -> tuple[Array, ...]:
        return self.assignment.by_expert(x, self.assignment.tokens)

    def gradient(self, walk: Walk, *grads: Array) -> Signals:
        return (walk.backend.cast(walk.backend.xp.sum(self.assignment.by_token(grads), axis=1), grads[0].dtype),)


class MixOp(Op):
    """Weights (T, K) and the experts' outputs -> each token's weighted sum, (T, D).

    The sum follows the epsilon rule. Of each term's relevance, the weight and the expert get half. The expert gets it
    all under CP-LRP, and with `holds_weights`, which is for a sigmoid router.
    """

    def __init__(self, assignment: Assignment, holds_weights: bool) -> None:
        self.assignment, self.holds_weights = assignment, holds_weights

    def forward(self, tape: Tape, weights: Array, *outputs: Array) -> Array:
        self.weights, self.outputs = weights[..., None], self.assignment.by_token(outputs)
        total = tape.backend.xp.sum(self.weights * self.outputs, axis=1)
        if tape.keeps_everything:
            self.total = total
        return tape.backend.cast(total, outputs[0].dtype)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        wide = walk.backend.widen(grad)[:, None, :]
        return self._signals(walk, wide * self.outputs, walk.backend.cast(wide * self.weights, grad.dtype))

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        return self.gradient(walk, grad if self._is_held(walk) else grad * 0.5)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        share = walk.over(relevance if self._is_held(walk) else relevance * 0.5, self.total)
        terms = share[:, None, :] * self.weights * self.outputs
        return self._signals(walk, terms, terms)

    def _signals(self, walk: Walk, on_weights: Array, on_outputs: Array) -> Signals:
        """From two arrays (T, K, D), one signal for each input."""
        xp = walk.backend.xp
        parts = self.assignment.by_expert(xp.reshape(on_outputs, (-1, on_outputs.shape[2])), self.assignment.pairs)
        return None if self._is_held(walk) else xp.sum(on_weights, axis=2), *parts

    def _is_held(self, walk: Walk) -> bool:
        return walk.holds_gates or (self.holds_weights and walk.kind is not Pass.GRADIENT)
