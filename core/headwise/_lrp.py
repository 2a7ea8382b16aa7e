"""The options of a relevance pass."""

import math
from dataclasses import dataclass
from typing import Any

from headwise._checks import check_bools, finite_number, one_of, positive_number
from headwise._errors import ConfigError, UnsupportedRuleError

RULES = ("epsilon", "gamma", "alpha_beta", "zbox")
ATTENTION_RULES = ("attnlrp", "cplrp")


@dataclass(frozen=True, kw_only=True)
class LRPConfig:
    """How relevance is propagated (AttnLRP, Achtibat et al. 2024).

    Attributes:
        epsilon: the stabiliser of every denominator.
        rule: the rule of linear layers: "epsilon", "gamma", "alpha_beta" or "zbox".
        attention: "attnlrp", or "cplrp", which holds attention weights and gates constant.
        bias_in_denominator: whether biases take their share of relevance.
        gamma: how much the gamma rule favours contributions of the output's own sign.
        alpha, beta: the weights of positive and negative contributions; `alpha - beta` is 1.
        low, high: the bounds of the input under the zbox rule.
        residual_gamma: at a residual sum, how much more a term counts if it has the sum's sign (Berend et al. 2026).
    """

    epsilon: float = 1e-6
    rule: str = "epsilon"
    attention: str = "attnlrp"
    bias_in_denominator: bool = False
    gamma: float = 0.25
    alpha: float = 1.0
    beta: float = 0.0
    low: float = 0.0
    high: float = 1.0
    residual_gamma: float = 0.0

    def __post_init__(self) -> None:
        positive_number("epsilon", self.epsilon)
        one_of("attention", self.attention, ATTENTION_RULES)
        check_bools(bias_in_denominator=self.bias_in_denominator)
        if self.rule not in RULES:
            raise _UnknownRuleError(f"rule must be one of {', '.join(map(repr, RULES))}, got {self.rule!r}")
        for name in ("epsilon", "gamma", "alpha", "beta", "low", "high", "residual_gamma"):
            # A NumPy scalar would promote float32 arrays to float64.
            object.__setattr__(self, name, finite_number(name, getattr(self, name)))
        for name in ("gamma", "residual_gamma"):
            if getattr(self, name) < 0:
                raise ConfigError(f"{name} must not be negative, got {getattr(self, name)}")
        if self.rule == "alpha_beta" and (self.beta < 0 or not math.isclose(self.alpha - self.beta, 1)):
            raise ConfigError(f"alpha - beta must be 1 with beta >= 0, got alpha={self.alpha}, beta={self.beta}")
        if self.low > self.high:
            raise ConfigError(f"low must not exceed high, got low={self.low}, high={self.high}")

    def to_dict(self) -> dict[str, Any]:
        """The options, as traces and dataset results store them: `residual_gamma` only where the rule is on."""
        return {name: value for name, value in vars(self).items() if value or name != "residual_gamma"}


class _UnknownRuleError(ConfigError, UnsupportedRuleError):
    """A rule that does not exist is both a bad option and unsupported."""


DEFAULT_CONFIG = LRPConfig()
