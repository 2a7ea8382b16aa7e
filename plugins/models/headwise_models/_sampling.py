"""Chooses the next token."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise._checks import finite_number, positive_number, whole_number


class Sampler:
    """Greedy at temperature 0, which is the default unless `top_k` or `top_p` is given. It draws on the host."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        self._temperature = finite_number("temperature", temperature)
        self._top_k = None if top_k is None else whole_number("top_k", top_k)
        self._top_p = 1.0 if top_p is None else positive_number("top_p", top_p)
        self._generator = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))
        if self._temperature < 0:
            raise ConfigError(f"temperature must not be negative, got {temperature}")
        if self._top_p > 1:
            raise ConfigError(f"top_p must be at most 1, got {top_p}")

    def choose(self, logits: NDArray[Any]) -> int:
        if self._temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self._top_k]
        mass = np.cumsum(np.exp((logits[order].astype(np.float64) - logits.max()) / self._temperature))
        kept = np.searchsorted(mass, self._top_p * mass[-1])  # the least prefix that holds top_p
        return int(order[np.searchsorted(mass, self._generator.random() * mass[kept])])
