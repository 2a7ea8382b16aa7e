"""Chooses the next token."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._internal.checks import whole_number

_Chances = NDArray[np.float64]  # positive, falling, and adding up to 1
_Kept = slice | NDArray[np.bool_]
_TOP_H_TOKENS = 100


def _entropy_terms(chances: _Chances) -> _Chances:
    return -chances * np.log(chances)


def _top_h(chances: _Chances, share: float) -> _Kept:
    """The likeliest tokens that hold at most this share of the entropy of the first hundred."""
    terms = _entropy_terms(chances[:_TOP_H_TOKENS] / chances[:_TOP_H_TOKENS].sum()).cumsum()
    return slice(max(1, np.count_nonzero(terms <= share * terms[-1])))


def _top_k(chances: _Chances, count: int) -> _Kept:
    return _epsilon(chances, chances[:count][-1])


def _top_p(chances: _Chances, mass: float) -> _Kept:
    """The least prefix that holds this mass."""
    return slice(np.searchsorted(chances.cumsum(), mass) + 1)


def _min_p(chances: _Chances, share: float) -> _Kept:
    return _epsilon(chances, share * chances[0])


def _typical(chances: _Chances, mass: float) -> _Kept:
    """The tokens whose surprise is nearest to the entropy, up to this mass (Meister et al. 2022)."""
    distance = np.abs(-np.log(chances) - _entropy_terms(chances).sum())
    order = np.argsort(distance, kind="stable")
    return np.asarray(distance <= distance[order[_top_p(chances[order], mass)][-1]])


def _epsilon(chances: _Chances, least: float) -> _Kept:
    return chances >= min(least, chances[0])


def _eta(chances: _Chances, least: float) -> _Kept:
    """A floor that falls as the entropy grows (Hewitt et al. 2022)."""
    return _epsilon(chances, min(least, least**0.5 * np.exp(-_entropy_terms(chances).sum())))


# In the order in which they apply, each with the value at which it keeps every token.
_LIMITS: dict[str, tuple[Callable[[_Chances, Any], _Kept], float | None]] = {
    "top_h": (_top_h, None),
    "top_k": (_top_k, None),
    "top_p": (_top_p, 1),
    "min_p": (_min_p, 0),
    "typical_p": (_typical, 1),
    "epsilon_cutoff": (_epsilon, 1),
    "eta_cutoff": (_eta, 1),
}


class Sampler:
    """Greedy at temperature 0. It draws on the host."""

    def __init__(self, settings: Mapping[str, Any], seed: int | None) -> None:
        self._temperature = settings["temperature"]
        self._limits = [(keep, settings[key]) for key, (keep, off) in _LIMITS.items() if settings.get(key, off) != off]
        self._generator = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))

    def choose(self, scores: NDArray[Any]) -> int:
        if self._temperature == 0:
            return int(scores.argmax())
        tokens, chances = self.candidates(scores)
        mass = chances.cumsum()
        return int(tokens[np.searchsorted(mass, self._generator.random() * mass[-1])])

    def candidates(self, scores: NDArray[Any]) -> tuple[NDArray[np.intp], _Chances]:
        """The tokens that can be drawn, likeliest first, and the chance of each."""
        tokens = np.argsort(-scores, kind="stable")
        with np.errstate(over="ignore"):
            chances = np.exp((scores[tokens].astype(np.float64) - scores.max()) / self._temperature)
        chances /= chances.sum()
        tokens, chances = tokens[chances > 0], chances[chances > 0]
        for keep, value in self._limits:
            kept = keep(chances, value)
            tokens, chances = tokens[kept], chances[kept] / chances[kept].sum()
        return tokens, chances
