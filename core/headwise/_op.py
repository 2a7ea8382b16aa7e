"""A primitive, and the rules that carry each kind of signal back through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar

from headwise._errors import UnsupportedRuleError
from headwise._lrp import LRPConfig
from headwise._stages import Axes
from headwise.backend import Array, Backend

Signals = tuple[Array | None, ...]
_VANISHING_EPSILON = 1e-12


class Pass(Enum):
    """What travels back. Each value is the name of the `Op` method that moves it."""

    GRADIENT = "gradient"
    RELEVANCE = "relevance"
    MODIFIED_GRADIENT = "modified_gradient"  # relevance in gradient form: multiply it by the value that it is on


@dataclass
class Walk:
    """What a rule may know of the reverse pass that calls it.

    `wants` says which inputs need a signal. `residual_gamma` is the config's at a residual sum, and 0 at any other op.
    """

    backend: Backend
    kind: Pass
    config: LRPConfig
    wants: Sequence[bool] = ()
    residual_gamma: float = 0.0

    @property
    def holds_gates(self) -> bool:
        """Whether attention weights and gates count as constants."""
        return self.kind is not Pass.GRADIENT and self.config.attention == "cplrp"

    def over(self, relevance: Array, z: Array) -> Array:
        """`relevance / stab(z)`, the signal of the epsilon rule."""
        return relevance / self.backend.stabilize(z, self.config.epsilon)


class Op:
    """One call of a primitive. `forward` keeps on the instance what the way back will read, which changes nothing.

    `forward(tape, *arrays)` returns an array or a tuple of them. A reverse method takes `(walk, *signals)`, one for
    each output (None where nothing arrived on one of several), and returns a tuple with a signal or None for each
    input. Gradients have the module's dtype, and both forms of relevance are float32 or better.

    For relevance, an op sets `linear`, or states `modified_gradient`, or states `relevance`. The rest is derived.
    """

    linear: ClassVar[bool] = False
    forward: Callable[..., Any]
    # The arrays that went in and came out. The tape sets them where a derived form or a `Rule` will read them.
    operands: Sequence[Array] = ()
    results: Sequence[Array] = ()
    _recorded = False
    _is_sum: ClassVar[bool] = False
    _only_moves: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and hasattr(super(cls, cls), "forward"):  # inherited rules are for another function
            for name in {"linear", "modified_gradient", "relevance"} - vars(cls).keys():
                setattr(cls, name, getattr(Op, name))

    def gradient(self, walk: Walk, *signals: Any, **_: Any) -> Signals:
        raise UnsupportedRuleError(f"the operation {type(self).__name__} has no gradient")

    def modified_gradient(self, walk: Walk, *signals: Any, **_: Any) -> Signals:
        """For a linear op, this is the gradient itself. Otherwise it is the exact rule's relevance over the input."""
        if self.linear:
            return self.gradient(walk, *signals)
        if not self._states("relevance"):
            raise UnsupportedRuleError(
                f"the operation {type(self).__name__} has no relevance rule: an op must set linear = True, or define "
                "modified_gradient or relevance"
            )
        widen, where = walk.backend.widen, walk.backend.xp.where
        limit = replace(walk.config, epsilon=_VANISHING_EPSILON, bias_in_denominator=True)
        arriving = (None if g is None else g * widen(y) for g, y in zip(signals, self.results, strict=True))
        shares = self.relevance(replace(walk, kind=Pass.RELEVANCE, config=limit), *arriving)
        return self._each_wanted(walk, shares, lambda r, x: where(x == 0, 0.0, r / where(x == 0, 1.0, x)))

    def relevance(self, walk: Walk, *signals: Any, **_: Any) -> Signals:
        """The input times the modified gradient of `R / stab(output)`. For a linear op, that is the epsilon rule."""
        return self._exact(self.modified_gradient, walk, signals)

    def _exact(self, gradient_form: Callable[..., Signals], walk: Walk, signals: Signals) -> Signals:
        quotients = (None if r is None else walk.over(r, y) for r, y in zip(signals, self.results, strict=True))
        return self._each_wanted(walk, gradient_form(walk, *quotients), lambda signal, x: x * signal)

    def _each_wanted(self, walk: Walk, signals: Signals, combine: Callable[[Array, Array], Array]) -> Signals:
        triples = zip(self._checked(signals, len(self.operands)), self.operands, walk.wants, strict=True)
        return tuple(
            combine(s, walk.backend.widen(x)) if wanted and s is not None else None for s, x, wanted in triples
        )

    def _checked(self, signals: Signals, count: int) -> Signals:
        """A bare array would otherwise be taken apart along its batch."""
        if not isinstance(signals, (tuple, list)) or len(signals) != count:
            raise UnsupportedRuleError(
                f"the way back through {type(self).__name__} must return a tuple with an entry for each of its {count} "
                f"inputs, got a {type(signals).__name__}"
            )
        return signals

    def _states(self, form: str) -> bool:
        return getattr(type(self), form) is not getattr(Op, form)

    def _reads_arrays(self, exact: bool) -> bool:
        """Whether a derived form will need `operands` and `results`. `exact` says that the exact form may run."""
        if self._states("relevance"):
            return not (self.linear or self._states("modified_gradient"))
        return exact

    def _axes(self, axes: Axes) -> Axes:
        """The output's, from those of an input of the same rank."""
        return axes


class Rule:
    """Another way back through the stages that it is chosen for, in both forms of relevance."""

    def fits(self, op: Op) -> bool:
        """Whether the rule is defined for this op. Where it is not, the op keeps its own."""
        return True

    def modified_gradient(self, walk: Walk, op: Op, *signals: Any, **_: Any) -> Signals:
        """As `Op.modified_gradient`. `op.operands` and `op.results` hold the arrays of the call."""
        raise UnsupportedRuleError(f"the rule {type(self).__name__} must define modified_gradient")
