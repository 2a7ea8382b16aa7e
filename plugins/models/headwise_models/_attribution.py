"""One forward pass of a network, from which any number of scores can be explained."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import LRPConfig, Module
from headwise._tape import Keep, Observer, Op, Pass, Signals, Tape, Walk
from headwise.backend import Array, Backend
from headwise_models._errors import NumericError


def finite_on_host(backend: Backend, name: str, array: Array) -> NDArray[Any]:
    host = backend.to_numpy(backend.widen(array))
    if not np.isfinite(host).all():
        raise NumericError(f"the {name} hold NaN or infinity: the weights are damaged, or the dtype is too narrow")
    return host


class _BlockCounter(Observer):
    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step

    def arriving(self, walk: Walk, stage: str, op: Op, signals: Signals) -> None:
        if stage.endswith(".output"):
            self._step()


class Attribution:
    """Runs `network` on `x`. `step` is called once for each block, in each direction.

    Relevance is input x modified gradient, or, if `exact`, the rules themselves with their denominators.
    """

    def __init__(self, network: Module, x: Array, *, exact: bool, step: Callable[[], None], **options: Any) -> None:
        self._exact = exact
        self._tape = Tape(network.backend, Keep.EVERYTHING if exact else Keep.MODIFIED_GRADIENT, _BlockCounter(step))
        self._input = self._tape.input(x)
        self._output = self._tape.run("", network, self._input, step=step, **options)
        self.output = self._output.data

    def relevance(self, direction: Array, config: LRPConfig) -> NDArray[Any]:
        """The relevance of the input for the score `sum(output * direction)`, summed over the input's last axis."""
        backend, tape = self._tape.backend, self._tape
        if self._exact:
            seed = direction * backend.widen(self.output)
            (relevance,) = tape.reverse(Pass.RELEVANCE, [(self._output, seed)], [self._input], config).signals
        else:
            (signal,) = tape.reverse(Pass.MODIFIED_GRADIENT, [(self._output, direction)], [self._input], config).signals
            relevance = signal * backend.widen(self._input.data)
        return finite_on_host(backend, "relevances", backend.xp.sum(relevance, axis=-1))
