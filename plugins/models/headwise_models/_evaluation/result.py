"""Deletion curves, their areas, and how sure those are."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from headwise.checks import one_of
from headwise.services import PathLike, replacing
from headwise_models._arrays import Floats

FORMAT_VERSION = 1
CONFIDENCE = 0.95
_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A mean over prompts, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


def intervals(values: Floats, seed: int) -> list[Estimate]:
    """A percentile bootstrap for each column of (prompts, columns). One seed draws the same prompts every time."""
    rng, count = np.random.default_rng(seed), len(values)
    means = [values[rng.integers(count, size=count)].mean(axis=0) for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
    return [Estimate(*map(float, triple)) for triple in zip(values.mean(axis=0), low, high, strict=True)]


def areas(curves: Floats) -> Floats:
    """The area under each row, over the fractions from 0 to 1, by trapezoids."""
    return np.asarray((curves[:, 1:] + curves[:, :-1]).mean(axis=1) / 2)


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        model, score_kind, deletion, seed: what was run.
        most_first, least_first: for each method, the score of each prompt at each of `fractions`, (prompts, steps + 1).
    """

    model: str
    score_kind: str
    deletion: str
    seed: int
    most_first: dict[str, Floats] = field(repr=False)
    least_first: dict[str, Floats] = field(repr=False)

    @property
    def methods(self) -> list[str]:
        return list(self.most_first)

    @property
    def prompts(self) -> int:
        """How many there were."""
        return len(self.most_first[self.methods[0]])

    @property
    def fractions(self) -> Floats:
        """The share of a prompt's tokens that is gone at each step."""
        steps = self.most_first[self.methods[0]].shape[1] - 1
        return np.asarray(np.arange(steps + 1) / steps)

    def gap(self, method: str) -> Estimate:
        """The area between a method's two curves. More is better, and a random order expects zero."""
        return self._estimate(self._gaps(method))

    def difference(self, method: str, other: str) -> Estimate:
        """The gap of `method` less that of `other`, paired by prompt."""
        return self._estimate(self._gaps(method) - self._gaps(other))

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values, with the version of this format. `evaluate --json` prints it."""

        def curve(scores: Floats) -> dict[str, Any]:
            points = zip(Estimate._fields, zip(*intervals(scores, self.seed), strict=True), strict=True)
            return {"area": self._estimate(areas(scores))._asdict(), "curve": {k: list(v) for k, v in points}}

        settings = {name: getattr(self, name) for name in ("model", "prompts", "score_kind", "deletion", "seed")}
        return {
            "format_version": FORMAT_VERSION,
            **settings,
            "confidence": CONFIDENCE,
            "fractions": self.fractions.tolist(),
            "methods": {
                method: {
                    "gap": self.gap(method)._asdict(),
                    "gap_by_prompt": self._gaps(method).tolist(),
                    "most_first": curve(self.most_first[method]),
                    "least_first": curve(self.least_first[method]),
                }
                for method in self.methods
            },
            "differences": [
                {"method": method, "other": other, **self.difference(method, other)._asdict()}
                for method, other in combinations(self.methods, 2)
            ],
        }

    def save_png(self, path: PathLike) -> None:
        """Draw the curves and the gaps."""
        from headwise_models._evaluation.figure import figure

        drawn = figure(self.to_dict())
        with replacing(path) as draft:
            drawn.savefig(draft, format="png")

    def _gaps(self, method: str) -> Floats:
        one_of("method", method, self.methods)
        return areas(self.least_first[method] - self.most_first[method])

    def _estimate(self, values: Floats) -> Estimate:
        return intervals(values[:, None], self.seed)[0]
