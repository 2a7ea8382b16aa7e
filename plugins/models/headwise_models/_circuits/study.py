"""Scores, faithfulness and circuits. A task is streamed through the model in batches, whose results add up."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from headwise import ConfigError
from headwise._internal.checks import check_bools, one_of, whole_number
from headwise._internal.services import progress
from headwise_models._arrays import Floats
from headwise_models._circuits.batch import Batch
from headwise_models._circuits.faithfulness import kept_parts, metric_of
from headwise_models._circuits.gradients import estimates
from headwise_models._circuits.graph import KINDS, Graph, Part
from headwise_models._circuits.patching import patching_effects
from headwise_models._circuits.steps import Probe
from headwise_models._circuits.structure import steps_of, unfit
from headwise_models._circuits.task import Task, batches, checked
from headwise_models._engines.native import NativeEngine
from headwise_models._engines.output_layers import LinearOutput
from headwise_models._errors import PromptError
from headwise_models._networks.decoder import Decoder
from headwise_models._pipeline import Pipeline
from headwise_models._results.circuit import Circuit, Scores, ends_of

METHODS = ("relp", "gradient", "integrated", "patch")
_SIZES = {"nodes": (1, 3, 10, 30, 100, 300), "edges": (10, 30, 100, 300, 1000, 3000, 10_000)}
_MOST_TOKENS = 512  # in a batch
_MOST_CHANGES = 1 << 26  # the numbers in a batch's table of all the writers' changes
_MOST_QUERIES = 32  # whose attention is shown
_LEAST_GAP = 1e-5  # between the two metrics, as a share of their size or of one logit; less is rounding
_graphs = WeakKeyDictionary[Pipeline, Graph]()


def attribute(
    pipeline: Pipeline, task: Task, of: str, method: str | None, steps: int, only: Any, by_token: bool
) -> Scores:
    return _Study(pipeline, task).scores(of, method, steps, only, by_token)


def faithfulness(pipeline: Pipeline, task: Task, names: Iterable[str]) -> float:
    study = _Study(pipeline, task)
    return study.faithfulness([study.graph.parts("names", names).values()])[0]


def circuit(pipeline: Pipeline, task: Task, of: str, method: str, steps: int, top: int, sizes: Any) -> Circuit:
    top, of, study = whole_number("top", top), one_of("of", of, KINDS[:3]), _Study(pipeline, task)
    if sizes is not None:
        sizes = [whole_number("sizes", size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
    if sizes and of == "neurons":
        raise ConfigError("sizes is for edges or nodes: a set of neurons has no faithfulness")
    scores, curve = study.scores(of, method, steps), {}
    if of in _SIZES:
        counts = sorted({min(size, len(scores)) for size in (top, *(_SIZES[of] if sizes is None else sizes))})
        ranked = list(study.graph.parts("names", scores.top(counts[-1])).values())
        curve = dict(zip(counts, study.faithfulness([ranked[:count] for count in counts]), strict=True))
    parts = scores.top(top)
    attention = study.attention({end for name, _ in parts for end in ends_of(name)[:2]})
    return Circuit(scores=scores, parts=parts, faithfulness=curve, tokens=scores.tokens, attention=attention)


class _Study:
    """A task's checked rows on one model."""

    def __init__(self, pipeline: Pipeline, task: Task) -> None:
        if not isinstance(engine := pipeline.engine, NativeEngine):
            raise unfit(f"they run on the native engine, which did not load {pipeline.name}")
        network, output_layer = engine.network, engine.output_layer
        if (
            not isinstance(network, Decoder)
            or type(network).wire is not Decoder.wire
            or not isinstance(output_layer, LinearOutput)
        ):
            raise unfit(f"this model's network is a {type(network).__name__}, not a plain decoder")
        if pipeline not in _graphs:
            _graphs[pipeline] = Graph(steps_of(network))
        self.graph, self._pipeline, self._task, self._pairs = _graphs[pipeline], pipeline, task, checked(task, pipeline)
        self._model, width = (network, output_layer, self.graph), network.embedding.stored.shape[1]
        self._groups = list(batches(self._pairs, _MOST_TOKENS, _MOST_CHANGES // (len(self.graph.writers) * width)))

    def scores(self, kind: str, method: str | None, steps: int, only: Any = None, by_token: bool = False) -> Scores:
        kind, steps = one_of("of", kind, KINDS), whole_number("steps", steps)
        method = one_of("method", ("patch" if kind == "layers" else "relp") if method is None else method, METHODS)
        chosen = self._chosen(kind, method, only)
        kind = next((part.kind for part in (chosen or {}).values()), kind)
        length = self._check(kind, by_token, only)
        parts, total, ends = list((chosen or {}).values()), np.zeros(()), np.zeros(2)
        rounds = len(parts) if method == "patch" else steps if method == "integrated" else 1
        tails = [max(pair.tail for pair in group) if by_token and method == "patch" else 1 for group in self._groups]
        with progress("patching" if method == "patch" else "attributing", rounds * sum(tails)) as advance:
            for batch in self._batches():
                if method == "patch":
                    each = [
                        part._replace(token=at) for part in parts for at in (range(batch.tail) if by_token else [None])
                    ]
                    found, clean = (
                        patching_effects(batch, each, advance).reshape(-1, batch.tail if by_token else 1),
                        batch.clean,
                    )
                else:
                    found, clean = estimates(batch, kind, method, steps, advance)
                # The tokens before the tail are the same in both runs, so patching one does nothing.
                found = (
                    np.pad(found, [(0, 0), (length - batch.tail, 0)])
                    if by_token
                    else found.sum(axis=tuple(range(1, found.ndim)))
                )
                total, ends = total + found, ends + _ends(batch, clean.end.data)
                del batch, clean  # before the next is made
        count, first, pipeline = len(self._pairs), self._pairs[0], self._pipeline
        names = chosen if method == "patch" and chosen is not None else self.graph.names(kind)
        by_name = dict(zip(names, total / count if by_token else (total / count).tolist(), strict=True))
        clean_input = pipeline.process(self._task.clean[0])
        return Scores(
            model=pipeline.name,
            of=kind,
            method=method,
            steps=steps if method == "integrated" else None,
            prompts=count,
            m_clean=float(ends[0] / count),
            m_corrupt=float(ends[1] / count),
            scores=by_name if chosen is None else {name: by_name[name] for name in chosen},
            tokens=clean_input.tokens.texts,
            corrupt_tokens=pipeline.process(self._task.corrupt[0]).tokens.texts,
            target=pipeline.head.name(first.target, clean_input),
            contrast=None if first.contrast is None else pipeline.head.name(first.contrast, clean_input),
        )

    def faithfulness(self, circuits: Sequence[Collection[Part]]) -> list[float]:
        if any(part.kind not in _SIZES for parts in circuits for part in parts):
            raise ConfigError("faithfulness takes edges or nodes. Neurons and layers are no circuit by themselves")
        kept, total, ends = [kept_parts(self.graph, parts) for parts in circuits], np.zeros(len(circuits)), np.zeros(2)
        with progress("testing the circuit", len(kept) * len(self._groups)) as advance:
            for batch in self._batches():
                ends += _ends(batch, batch.clean.end.data)
                for index, flags in enumerate(kept):
                    total[index] += metric_of(batch, flags)
                    advance()
                del batch
        is_same = all(np.array_equal(pair.clean, pair.corrupt) for pair in self._pairs)
        if is_same or abs(ends[0] - ends[1]) <= _LEAST_GAP * max(*np.abs(ends), len(self._pairs)):
            raise PromptError(
                f"the metric is {ends[0] / len(self._pairs):.4f} on the clean prompts and on the corrupt ones alike, "
                "so there is nothing for a circuit to be faithful to; the corrupt prompts must change the answer"
            )
        return [float(share) + 0.0 for share in (total - ends[1]) / (ends[0] - ends[1])]

    def attention(self, writers: Collection[str]) -> dict[str, Floats]:
        """The weights of those that are heads, on the first clean prompt."""
        graph, ids, probes = self.graph, self._pairs[0].clean, [Probe() for _ in self.graph.steps]
        batch = Batch(*self._model, [self._pairs[0]._replace(corrupt=ids)], min(len(ids), _MOST_QUERIES))
        batch.run(batch.tape(), batch.clean_input, probes)
        return {
            name: batch.backend.to_numpy(probes[step].ops[0].weights()[0, head, -batch.tail :, :])
            .astype(np.float64)
            .round(4)
            for name, (step, head) in zip(graph.writers, graph.sources, strict=True)
            if name in writers and step >= 0 and probes[step].ops
        }

    def _check(self, kind: str, by_token: bool, only: Any) -> int:
        """Return the length of the first row."""
        check_bools(by_token=by_token)
        self.graph.check(kind)
        lengths = [len(pair.clean) for pair in self._pairs]
        if by_token and kind not in ("nodes", "layers"):
            raise ConfigError(f"by_token is for nodes or layers, not {kind}")
        if by_token and (row := next((i for i, length in enumerate(lengths) if length != lengths[0]), None)):
            raise PromptError(
                f"by_token needs rows of one length, but row 0 has {lengths[0]} tokens and row {row} {lengths[row]}"
            )
        if kind == "neurons" and only is None and (without := [s.layer for s in self.graph.steps if not s.size]):
            warnings.warn(f"the layers {without} have experts in place of neurons, and are left out", stacklevel=5)
        return lengths[0]

    def _chosen(self, kind: str, method: str, only: Any) -> dict[str, Part] | None:
        if only is None and method == "patch" and kind in ("edges", "neurons"):
            raise ConfigError(
                f"'patch' runs the model once for each part, so for {kind} it needs their names in only=. "
                "Find the strongest with another method first"
            )
        if only is None:
            return self.graph.parts("only", self.graph.names(kind)) if method == "patch" else None
        chosen = self.graph.parts("only", only)
        for name, part in chosen.items():
            if kind not in ("nodes", part.kind):  # "nodes" is also what a caller gets by saying nothing
                raise ConfigError(f"of is {kind!r}, but only names {part.kind}, such as {name!r}")
        return chosen

    def _batches(self) -> Iterator[Batch]:
        return (Batch(*self._model, group) for group in self._groups)


def _ends(batch: Batch, clean: Any) -> Floats:
    return np.concatenate([batch.metric(clean), batch.metric(batch.corrupt.end.data)])
