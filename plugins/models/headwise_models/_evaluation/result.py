"""Deletion curves, their areas, how often each method points at the evidence, and how sure those figures are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations
from statistics import NormalDist
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from headwise import StateError
from headwise._internal.checks import has_shape, one_of
from headwise._internal.services import printable
from headwise_models._arrays import Flags, Floats
from headwise_models._results.codec import Result
from headwise_models._results.views import HasPlot

CONFIDENCE = 0.95
_RESAMPLES = 2000
_SCORES = {"centered": "centered logit", "logit": "logit", "contrast": "difference of logits"}


class Estimate(NamedTuple):
    """A mean over prompts, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Curve:
    """The score as parts are deleted in one order. `area` and `curve` have the keys of an `Estimate`.

    Attributes:
        by_prompt: (prompts, steps + 1). Version 0.2.0 did not store it.
    """

    area: dict[str, float]
    curve: dict[str, Floats]
    by_prompt: Floats | None = None


@dataclass(frozen=True, eq=False)
class MethodResult:
    """`hit_by_prompt` is over the prompts that have evidence."""

    gap: dict[str, float]
    gap_by_prompt: Floats
    most_first: Curve
    least_first: Curve
    hit_rate: dict[str, float] | None = None
    hit_by_prompt: Flags | None = None


@dataclass(frozen=True)
class Difference:
    """The gap of `method` less that of `other`."""

    method: str
    other: str
    mean: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation(Result, HasPlot):
    """What `evaluate` returns.

    Attributes:
        model, input_kind, score_kind, deletion, seed: what was run.
        prompts: how many there were.
        fractions: the share of a prompt that is gone at each step.
        is_predicted: for each prompt, whether its target is what the model predicts.
    """

    model: str
    prompts: int
    input_kind: Literal["text", "image"] = "text"
    score_kind: str
    deletion: str
    seed: int
    confidence: float = CONFIDENCE
    fractions: Floats = field(repr=False)
    is_predicted: Flags | None = field(default=None, repr=False)
    by_method: dict[str, MethodResult] = field(repr=False)
    differences: list[Difference] = field(repr=False)

    _noun: ClassVar[str] = "an evaluation"
    _marks: ClassVar[tuple[str, ...]] = ("methods", "fractions")

    @classmethod
    def from_curves(cls, curves: Mapping[str, Floats], hits: Mapping[str, Flags], *, seed: int, **run: Any) -> Self:
        """`curves` has (2, prompts, steps + 1) for each method: most relevant first, and then least."""

        def estimate(values: Floats) -> dict[str, Any]:
            means = _resamples(len(values), seed) @ values
            low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
            found = {"mean": values.mean(axis=0), "low": low, "high": high}
            return found if values.ndim > 1 else {name: float(value) for name, value in found.items()}

        def curve(scores: Floats) -> Curve:
            return Curve(estimate(_mean_heights(scores)), estimate(scores), scores)

        gaps = {name: _mean_heights(least - most) for name, (most, least) in curves.items()}
        by_method = {
            name: MethodResult(
                estimate(gaps[name]),
                gaps[name],
                curve(most),
                curve(least),
                hit_rate=_share(hits[name])._asdict() if hits else None,
                hit_by_prompt=hits.get(name),
            )
            for name, (most, least) in curves.items()
        }
        differences = [Difference(a, b, **estimate(gaps[a] - gaps[b])) for a, b in combinations(curves, 2)]
        return cls(
            prompts=len(next(iter(gaps.values()))), seed=seed, by_method=by_method, differences=differences, **run
        )

    @property
    def methods(self) -> list[str]:
        return list(self.by_method)

    @property
    def most_first(self) -> dict[str, Floats]:
        """For each method, the score of each prompt at each of `fractions`, (prompts, steps + 1)."""
        return {name: _by_prompt(each.most_first) for name, each in self.by_method.items()}

    @property
    def least_first(self) -> dict[str, Floats]:
        """The same, with the least relevant parts deleted first."""
        return {name: _by_prompt(each.least_first) for name, each in self.by_method.items()}

    @property
    def caption(self) -> str:
        """One line that says what was run."""
        inputs, zeroed = ("images", "regions") if self.input_kind == "image" else ("prompts", "embeddings")
        deletion = f"{zeroed} set to zero" if self.deletion == "zero" else "tokens removed"
        deletion += f", up to {self.fractions[-1]:.0%}" * bool(self.fractions[-1] < 1)
        run = f"{self.prompts} {inputs}, {_SCORES[self.score_kind]}, {deletion}, {self.confidence:.0%} intervals"
        return f"{printable(self.model)}: {run}"

    def gap(self, method: str) -> Estimate:
        """The area between a method's two curves. More is better, and a random order expects zero."""
        return Estimate(**self._of(method).gap)

    def difference(self, method: str, other: str) -> Estimate:
        """The gap of `method` less that of `other`, paired by prompt."""
        if self._of(method) is self._of(other):
            return Estimate(0.0, 0.0, 0.0)
        (own,) = (each for each in self.differences if {each.method, each.other} == {method, other})
        return (
            Estimate(own.mean, own.low, own.high) if own.method == method else Estimate(-own.mean, -own.high, -own.low)
        )

    def hit_rate(self, method: str) -> Estimate:
        """How often the word that a method ranks highest lies in the evidence, as in the pointing game."""
        if (rate := self._of(method).hit_rate) is None:
            raise StateError("no prompt of this evaluation has evidence; give evidence=, or use long_prompts")
        return Estimate(**rate)

    def _of(self, method: str) -> MethodResult:
        return self.by_method[one_of("method", method, self.methods)]

    def _to_stored(self) -> dict[str, Any]:
        return {"methods" if name == "by_method" else name: value for name, value in super()._to_stored().items()}

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"by_method": stored["methods"]}

    def _validated(self) -> Self:
        one_of("score_kind", self.score_kind, _SCORES)
        pairs = sorted(sorted((each.method, each.other)) for each in self.differences)
        if not self.by_method or pairs != sorted(map(sorted, combinations(self.methods, 2))):
            raise ValueError("it needs a method, and one difference for each pair of methods")
        for each in self.by_method.values():
            has_shape("gap_by_prompt", each.gap_by_prompt.shape, self.prompts)
            for order in (each.most_first, each.least_first):
                for estimate in (each.gap, each.hit_rate or each.gap, order.area, order.curve):
                    if sorted(estimate) != sorted(Estimate._fields):
                        raise ValueError(f"an estimate has the keys {list(estimate)!r:.200}")
                for points in order.curve.values():
                    has_shape("a curve", points.shape, *self.fractions.shape)
                if order.by_prompt is not None:
                    has_shape("by_prompt", order.by_prompt.shape, self.prompts, *self.fractions.shape)
        return self


@lru_cache(1)
def _resamples(count: int, seed: int) -> Floats:
    """Each prompt's weight in each mean of a percentile bootstrap. All figures of a run share them."""
    rng = np.random.default_rng(seed)
    return np.array([np.bincount(rng.integers(count, size=count), minlength=count) / count for _ in range(_RESAMPLES)])


def _mean_heights(curves: Floats) -> Floats:
    """Of each row, by trapezoids."""
    return np.asarray((curves[:, 1:] + curves[:, :-1]).mean(axis=1) / 2)


def _share(flags: Flags) -> Estimate:
    """With Wilson's interval. A bootstrap's would have no width where all the flags agree."""
    share, spread = float(flags.mean()), NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / len(flags)
    middle, reach = share + spread / 2, (spread * share * (1 - share) + spread**2 / 4) ** 0.5
    return Estimate(share, *(float(np.clip(edge / (1 + spread), 0, 1)) for edge in (middle - reach, middle + reach)))


def _by_prompt(curve: Curve) -> Floats:
    if curve.by_prompt is None:
        raise StateError("this evaluation was stored with mean curves alone; they are in to_dict()['methods']")
    return curve.by_prompt
