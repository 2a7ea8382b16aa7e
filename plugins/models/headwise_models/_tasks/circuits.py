"""What every model has for circuits. One that is no causal language model says so."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from headwise import ConfigError
from headwise.checks import whole_number
from headwise_models._circuits.graph import Graph
from headwise_models._circuits.results import Circuit, Scores, ends_of
from headwise_models._circuits.structure import steps_of, unfit
from headwise_models._circuits.study import Study
from headwise_models._circuits.task import Task, checked
from headwise_models._explaining.scores import Readout
from headwise_models._family import Plan

_SIZES = {"nodes": (1, 3, 10, 30, 100, 300), "edges": (10, 30, 100, 300, 1000, 3000, 10_000)}


class Traceable:
    name: str
    _network: Any
    _plan: Plan
    _readout: Readout
    _vocabulary: Any

    def attribute(
        self, task: Task, *, of: str = "nodes", method: str = "relp", steps: int = 5, only: Iterable[str] | None = None
    ) -> Scores:
        """Score each part by how much the task's metric falls when it alone takes its value from the corrupt run.

        Args:
            of: "nodes" (the input, the heads and the MLPs), "edges" or "neurons".
            method: "patch" measures that fall. "relp", "gradient" and "integrated" estimate it for all parts at once.
            steps: how many runs "integrated" averages.
            only: the names to score, all of one kind. "patch" needs them for edges and neurons.
        """
        return self._scores(self._study(task), of, method, steps, only)

    def faithfulness(self, task: Task, names: Iterable[str]) -> float:
        """The share of the metric's gap, from corrupt to clean, that these edges or these nodes carry by themselves."""
        parts = self._graph.parts("names", names)
        return self._study(task).faithfulness([parts.values()])[0]

    def circuit(
        self,
        task: Task,
        *,
        of: str = "nodes",
        method: str = "relp",
        steps: int = 5,
        top: int = 30,
        sizes: Iterable[int] | None = None,
    ) -> Circuit:
        """`attribute`, then the faithfulness of the strongest parts, as something to draw.

        Args:
            top: how many parts the circuit has.
            sizes: the counts of parts to measure besides; by default several, each about three times the last.
        """
        top, study = whole_number("top", top), self._study(task)
        if sizes is not None:
            sizes = [whole_number("sizes", size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
        if sizes and of == "neurons":
            raise ConfigError("sizes is for edges or nodes: a set of neurons has no faithfulness")
        scores, curve = self._scores(study, of, method, steps, None), {}
        if of in _SIZES:
            counts = sorted({min(size, len(scores)) for size in (top, *(_SIZES[of] if sizes is None else sizes))})
            ranked = list(self._graph.parts("names", scores.top(counts[-1])).values())
            curve = dict(zip(counts, study.faithfulness([ranked[:count] for count in counts]), strict=True))
        parts = scores.top(top)
        ends = {end for name, _ in parts for end in ends_of(name)[:2]}
        tokens = self._vocabulary.prompt(task.clean[0]).texts
        return Circuit(scores=scores, parts=parts, faithfulness=curve, tokens=tokens, attention=study.attention(ends))

    @cached_property
    def _graph(self) -> Graph:
        if self._plan.task != "language model":
            raise unfit(f"this is a model of the kind {self._plan.task!r}")
        return Graph(steps_of(self._network))

    def _study(self, task: Task) -> Study:
        return Study(self.name, self._network, self._readout, self._graph, checked(task, self._vocabulary))

    def _scores(self, study: Study, of: str, method: str, steps: int, only: Iterable[str] | None) -> Scores:
        scores, without = study.scores(of, method, steps, only), [s.layer for s in self._graph.steps if not s.size]
        if of == "neurons" and only is None and without:
            warnings.warn(f"the layers {without} have experts in place of neurons, and are left out", stacklevel=3)
        return scores
