"""Whether a difference matters: what two sides make a model predict, and which stages are to thank for the gap."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]

VERSION = 1
_LEAST_KL = 1e-4  # in nats. Below it, no probability has moved by as much as a hundredth.


@dataclass
class Prediction:
    """One side's logits (positions, classes), which may be only the last positions' of a text.

    Attributes:
        names: the name of the top class at each position.
        relevance: by position, the class that was explained and the relevance of each token or patch.
    """

    logits: Floats
    names: list[str]
    tokens: list[str]
    noun: str
    independent: bool
    relevance: dict[int, tuple[int, Floats]] = field(default_factory=dict)

    def log_probabilities(self, position: int) -> Floats:
        """(1, classes); or (classes, 2) if each class is a yes or a no of its own."""
        z = self.logits[position].astype(np.float64)
        z = np.stack([z, np.zeros_like(z)], axis=-1) if self.independent else z[None]
        z = z - z.max(axis=-1, keepdims=True)
        result: Floats = z - np.log(np.exp(z).sum(axis=-1, keepdims=True))
        return result


@dataclass(frozen=True)
class PositionDiff:
    """What the two sides predict at one position. A classifier has a single one.

    Attributes:
        token: the text at this position; empty for a classifier.
        top_a, top_b: each side's most likely token or label. `flipped` is whether their ids differ.
        kl: KL(A || B) in nats. It is infinite, as is `logit_gap`, if a logit is not finite.
        logit_gap: the largest absolute difference of a logit.
        rank_correlation: Spearman's, of the two sides' relevance for one target. None where it was not measured.
    """

    position: int
    token: str
    top_a: str
    top_b: str
    flipped: bool
    kl: float
    logit_gap: float
    rank_correlation: float | None


@dataclass(frozen=True)
class DiffOutcome:
    """A model's predictions on the two sides.

    Attributes:
        noun: what is predicted: "token" or "label".
        costs: each forward stage's share of KL(A || B) + KL(B || A), to first order, with the largest first. A stage
            whose error undoes those of others has a negative one.
    """

    noun: str
    positions: tuple[PositionDiff, ...]
    costs: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def flips(self) -> int:
        return sum(position.flipped for position in self.positions)

    @property
    def kl(self) -> float:
        """The largest at any position."""
        return max(position.kl for position in self.positions)

    @property
    def rank_correlation(self) -> float | None:
        """The lowest at any position."""
        return min((p.rank_correlation for p in self.positions if p.rank_correlation is not None), default=None)

    @property
    def same(self) -> bool:
        """Whether no top token flips, and no KL is above 1e-4."""
        return not self.flips and self.kl <= _LEAST_KL

    def __str__(self) -> str:
        count = len(self.positions)
        if count == 1:
            top = f"the top {self.noun} {'flips' if self.flips else 'is the same'}, KL is {self.kl:.1e}"
        else:
            where = f"flips at {self.flips} of" if self.flips else "is the same at all"
            top = f"the top {self.noun} {where} {count} positions, KL is up to {self.kl:.1e}"
        if self.rank_correlation is None:
            return top
        return f"{top}, and the rank correlation of relevance is {'at least ' * (count > 1)}{self.rank_correlation:.3f}"

    def _as_json(self) -> dict[str, Any]:
        positions = [as_json(position) for position in self.positions]
        summary = {"format_version": VERSION, "noun": self.noun, "same": self.same, "flips": self.flips}
        return summary | {"positions": positions, "costs": dict(self.costs)}


def as_json(record: Any) -> dict[str, Any]:
    """A dataclass's fields. JSON has no infinity."""
    return {key: "inf" if value == math.inf else value for key, value in asdict(record).items()}


def compare_predictions(a: Prediction, b: Prediction, costs: Mapping[str, float]) -> DiffOutcome:
    """At the final positions that both have."""
    count, whole = min(len(a.logits), len(b.logits)), max(a, b, key=lambda each: len(each.logits))
    positions = []
    for index in range(-count, 0):
        with np.errstate(all="ignore"):
            log_a, log_b = a.log_probabilities(index), b.log_probabilities(index)
            kl = float((np.exp(log_a) * (log_a - log_b)).sum())
            gap = float(np.abs(a.logits[index].astype(np.float64) - b.logits[index]).max())
        position, finite = max(len(whole.logits), len(whole.tokens)) + index, math.isfinite(gap)
        one, other = a.relevance.get(position), b.relevance.get(position)
        positions.append(
            PositionDiff(
                position=position,
                token=whole.tokens[index] if whole.tokens else "",
                top_a=a.names[index],
                top_b=b.names[index],
                flipped=bool(a.logits[index].argmax() != b.logits[index].argmax()),
                kl=max(kl, 0.0) if finite else math.inf,
                logit_gap=gap if finite else math.inf,
                rank_correlation=_spearman(one[1], other[1]) if one and other and one[0] == other[0] else None,
            )
        )
    return DiffOutcome(a.noun, tuple(positions), dict(sorted(costs.items(), key=lambda item: -item[1])))


def _spearman(one: Floats, other: Floats) -> float | None:
    """Over the tokens that either side gives any relevance: the later ones of a causal model would all be ties."""
    seen = (one != 0) | (other != 0)
    if seen.sum() < 2 or not np.isfinite([one, other]).all():
        return None
    x, y = _centred_ranks(one[seen]), _centred_ranks(other[seen])
    return float(x @ y / math.sqrt((x @ x) * (y @ y))) if x.any() and y.any() else None


def _centred_ranks(values: Floats) -> Floats:
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = (np.cumsum(counts) - counts / 2)[group] - len(values) / 2
    return ranks
