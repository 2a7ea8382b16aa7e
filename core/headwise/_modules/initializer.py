"""Makes the first values of parameters, on the host, so that a seed gives the same weights on every backend."""

import math
from typing import Any, TypeAlias

import numpy as np

from headwise._checks import one_of, whole_number
from headwise._modules.module import Module
from headwise._parameter import Parameter

Seed: TypeAlias = "int | np.random.Generator | None"


class Initializer:
    """Makes the parameters of `owner`, on its device and in its dtype."""

    def __init__(self, owner: Module, seed: Seed, init: str) -> None:
        self._backend, self._dtype = owner.backend, owner.dtype
        self._init = one_of("init", init, ("xavier", "normal", "zeros"))
        is_number = seed is not None and not isinstance(seed, np.random.Generator)
        self._seed: Seed = whole_number("seed", seed, 0) if is_number else seed

    @property
    def _generator(self) -> "np.random.Generator":
        seed = self._backend.draw_seed() if self._seed is None else self._seed
        self._seed = np.random.default_rng(seed)  # a generator passes through
        return self._seed

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of a sub-module with weights. They all draw from one stream."""
        seed = None if self._init == "zeros" else self._generator
        return {"seed": seed, "init": self._init, "device": self._backend, "dtype": self._dtype}

    def weight(self, *shape: int) -> Parameter:
        """A weight whose first axis is its outputs."""
        if self._init == "zeros":
            return self.constant(0.0, *shape)
        if self._init == "normal":
            values = self._generator.normal(0.0, 0.02, shape)
        else:
            bound = math.sqrt(6 / (shape[0] + math.prod(shape[1:])))
            values = self._generator.uniform(-bound, bound, shape)
        return Parameter(self._backend.from_numpy(values, self._dtype))

    def constant(self, value: float, *shape: int) -> Parameter:
        zeros = self._backend.zeros(shape, self._backend.dtype(self._dtype))
        return Parameter(zeros + value if value else zeros)
