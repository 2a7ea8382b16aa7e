"""Streams a task through a model in batches, and adds up what each gives."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise.checks import one_of, whole_number
from headwise.services import progress
from headwise_models._circuits.batch import Batch
from headwise_models._circuits.faithfulness import kept_parts, metric_of
from headwise_models._circuits.gradients import estimates
from headwise_models._circuits.graph import KINDS, Graph, Part
from headwise_models._circuits.patching import falls
from headwise_models._circuits.results import Scores
from headwise_models._circuits.steps import Probe
from headwise_models._circuits.task import Pair, batches
from headwise_models._errors import PromptError
from headwise_models._explaining.scores import Floats, Readout
from headwise_models._networks.decoder import Decoder

METHODS = ("relp", "gradient", "integrated", "patch")
_MOST_TOKENS = 512  # in a batch
_MOST_CHANGES = 1 << 26  # the numbers in a batch's table of all the writers' changes
_MOST_QUERIES = 32  # whose attention is shown
_LEAST_GAP = 1e-5  # between the two metrics, as a share of their size or of one logit; less is rounding


class Study:
    """A task's checked rows on one model."""

    def __init__(self, name: str, network: Decoder, readout: Readout, graph: Graph, pairs: Sequence[Pair]) -> None:
        self._name, self._model, self._graph, self._pairs = name, (network, readout, graph), graph, pairs
        width = network.embedding.stored.shape[1]
        self._groups = list(batches(pairs, _MOST_TOKENS, _MOST_CHANGES // (len(graph.writers) * width)))

    def scores(self, kind: str, method: str, steps: int, only: Any = None) -> Scores:
        kind, method, steps = one_of("of", kind, KINDS), one_of("method", method, METHODS), whole_number("steps", steps)
        chosen = self._chosen(kind, method, only)
        kind = next((part.kind for part in (chosen or {}).values()), kind)
        self._graph.check(kind)
        rounds = len(chosen or ()) if method == "patch" else steps if method == "integrated" else 1
        total, ends = np.zeros(()), np.zeros(2)
        with progress("patching" if method == "patch" else "attributing", rounds * len(self._groups)) as advance:
            for batch in self._batches():
                if method == "patch":
                    found, clean = falls(batch, list((chosen or {}).values()), advance), batch.clean
                else:
                    found, clean = estimates(batch, kind, method, steps, advance)
                total, ends = total + found, ends + _ends(batch, clean.end.data)
                del batch, clean  # before the next is made
        count = len(self._pairs)
        names = chosen if method == "patch" and chosen is not None else self._graph.names(kind)
        by_name = dict(zip(names, (total / count).tolist(), strict=True))
        return Scores(
            model=self._name,
            of=kind,
            method=method,
            steps=steps if method == "integrated" else None,
            prompts=count,
            m_clean=float(ends[0] / count),
            m_corrupt=float(ends[1] / count),
            _by_name=by_name if chosen is None else {name: by_name[name] for name in chosen},
        )

    def faithfulness(self, circuits: Sequence[Collection[Part]]) -> list[float]:
        if any(part.kind == "neurons" for parts in circuits for part in parts):
            raise ConfigError("faithfulness takes edges or nodes. Neurons leave open what attention would carry")
        kept, total, ends = [kept_parts(self._graph, parts) for parts in circuits], np.zeros(len(circuits)), np.zeros(2)
        with progress("testing the circuit", len(kept) * len(self._groups)) as advance:
            for batch in self._batches():
                ends += _ends(batch, batch.clean.end.data)
                for index, flags in enumerate(kept):
                    total[index] += metric_of(batch, flags)
                    advance()
                del batch
        is_same = all(np.array_equal(pair.clean, pair.corrupt) for pair in self._pairs)
        if is_same or abs(ends[0] - ends[1]) <= _LEAST_GAP * max(*np.abs(ends), len(self._pairs)):
            raise self._no_gap(ends[0] / len(self._pairs))
        return [float(share) + 0.0 for share in (total - ends[1]) / (ends[0] - ends[1])]

    def attention(self, writers: Collection[str]) -> dict[str, Floats]:
        """The weights of those that are heads, on the first clean prompt."""
        graph, ids, probes = self._graph, self._pairs[0].clean, [Probe() for _ in self._graph.steps]
        batch = Batch(*self._model, [self._pairs[0]._replace(corrupt=ids)], min(len(ids), _MOST_QUERIES))
        batch.run(batch.tape(), batch.clean_input, probes)
        return {
            name: batch.backend.to_numpy(probes[step].ops[0].weights()[0, head, ...]).astype(np.float64).round(4)
            for name, (step, head) in zip(graph.writers, graph.sources, strict=True)
            if name in writers and step >= 0 and probes[step].ops
        }

    def _chosen(self, kind: str, method: str, only: Any) -> dict[str, Part] | None:
        if only is None and method == "patch" and kind != "nodes":
            raise ConfigError(
                f"'patch' runs the model once for each part, so for {kind} it needs their names in only=. "
                "Find the strongest with another method first"
            )
        if only is None:
            return self._graph.parts("only", self._graph.writers) if method == "patch" else None
        chosen = self._graph.parts("only", only)
        for name, part in chosen.items():
            if kind not in ("nodes", part.kind):  # "nodes" is also what a caller gets by saying nothing
                raise ConfigError(f"of is {kind!r}, but only names {part.kind}, such as {name!r}")
        return chosen

    def _batches(self) -> Iterator[Batch]:
        return (Batch(*self._model, group) for group in self._groups)

    def _no_gap(self, metric: float) -> PromptError:
        return PromptError(
            f"the metric is {metric:.4f} on the clean prompts and on the corrupt ones alike, so there is nothing for a "
            "circuit to be faithful to; the corrupt prompts must change the answer"
        )


def _ends(batch: Batch, clean: Any) -> Floats:
    return np.concatenate([batch.metric(clean), batch.metric(batch.corrupt.end.data)])
