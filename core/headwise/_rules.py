"""Rules that can be chosen for a stage in place of its own."""

from dataclasses import dataclass, replace

from headwise._lrp import LRPConfig
from headwise._op import Op, Pass, Rule, Signals, Walk
from headwise._ops.linear import LinearOp, gamma_signal
from headwise.backend import Array


@dataclass(frozen=True)
class Gamma(Rule):
    """For linear layers: a term counts `1 + gamma` times if it has its output's sign (Montavon et al. 2019)."""

    gamma: float = 0.25

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", LRPConfig(gamma=self.gamma).gamma)

    def fits(self, op: Op) -> bool:
        return isinstance(op, LinearOp)

    def modified_gradient(self, walk: Walk, op: Op, grad: Array) -> Signals:
        (x, weight, bias), widen = op.operands, walk.backend.widen
        z = widen(op.results[0])
        return gamma_signal(walk.backend, self.gamma, widen(x), weight, bias, z, grad * z, 0.0), None, None


@dataclass(frozen=True)
class TrueGradient(Rule):
    """Input times the plain gradient."""

    def modified_gradient(self, walk: Walk, op: Op, *signals: Array) -> Signals:
        return op.gradient(replace(walk, kind=Pass.GRADIENT), *signals)
