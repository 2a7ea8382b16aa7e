"""Scores of the form `(z_clean - z_corrupt) . g`, for every part from one reverse pass."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from headwise.backend import Array
from headwise.ops import Keep, Pass, Tape, Value
from headwise_models._arrays import Floats, all_on_host
from headwise_models._circuits.batch import Batch, Run
from headwise_models._circuits.head_operands import HeadOperands
from headwise_models._circuits.steps import Attention, Probe


def estimates(batch: Batch, kind: str, method: str, steps: int, advance: Callable[[], None]) -> tuple[Floats, Run]:
    """The scores' sums over the rows, in the order of `Graph.names`, and the clean run.

    Nodes and layers have one for each token of the tail, on a second axis.
    """
    if method != "integrated":
        trial = _Trial(batch, batch.clean_input, kind, method == "relp")
        found = trial.scores(trial.run)
        advance()
        return found, trial.run
    low, total = batch.corrupt.input.data, np.zeros(())
    for step in range(steps):
        between = low + (step + 0.5) / steps * (batch.clean_input - low)
        total = total + _Trial(batch, between, kind, False).scores(batch.clean)
        advance()
    return total / steps, batch.clean


class _Trial:
    """The run on which g is taken. If it is `modified`, g follows the rules of relevance, except in attention."""

    def __init__(self, batch: Batch, start: Array, kind: str, modified: bool) -> None:
        self._batch, self._backend, self._kind, self._modified = batch, batch.backend, kind, modified
        self._pass = Pass.MODIFIED_GRADIENT if modified else Pass.GRADIENT
        self._tape, self._probes = self._new_tape(), [Probe(splits=kind == "edges") for _ in batch.graph.steps]
        self.run = batch.run(self._tape, start, self._probes)

    def scores(self, clean: Run) -> Floats:
        parts = self._edges(clean) if self._kind == "edges" else self._points(clean)
        return np.concatenate(all_on_host("scores", [(self._backend, part) for part in parts])).astype(np.float64)

    def _new_tape(self) -> Tape:
        return Tape(self._backend, Keep.MODIFIED_GRADIENT if self._modified else Keep.EVERYTHING)

    def _signals(self, sources: Sequence[Value]) -> list[Array]:
        hidden = self._batch.hidden(self._tape, self.run.end)
        slopes = self._batch.directions(hidden.data, true_gradient=not self._modified)
        like = self._backend.widen(hidden.data) if self._modified else hidden.data
        seed = self._backend.from_numpy(slopes[:, None], self._backend.dtype_name(like))
        return self._tape.reverse(self._pass, [(hidden, seed)], sources).signals

    def _points(self, clean: Run) -> Iterator[Array]:
        """Nodes, neurons or layers. The projection is linear, so a head's score can be read before it."""
        xp, widen, steps = self._backend.xp, self._backend.widen, self._batch.graph.steps

        def values(run: Run) -> list[tuple[Value, int]]:
            """Each with the number of scores that lie side by side in it."""
            both = list(zip(steps, run.steps, strict=True))
            if self._kind == "layers":
                return [(stream, 1) for stream in (*run.streams[2::2], run.end)]
            if self._kind == "neurons":
                return [(ran.inner, step.size) for step, ran in both[1::2] if ran.inner is not None]
            own = ((r.inner, s.size) if isinstance(s, Attention) and r.inner else (r.output, 1) for s, r in both)
            return [(run.input, 1), *own]

        signals = self._signals([value for value, _ in values(self.run)])
        for signal, (high, count), (low, _) in zip(signals, values(clean), values(self._batch.corrupt), strict=True):
            terms = xp.sum((widen(high.data) - widen(low.data)) * widen(signal), axis=0)
            by_token = xp.sum(xp.reshape(terms, (terms.shape[0], count, -1)), axis=2).T
            yield xp.sum(by_token, axis=1) if self._kind == "neurons" else by_token

    def _edges(self, clean: Run) -> Iterator[Array]:
        """One matmul for each step: of its readers' signals with the changes of all the writers before it."""
        backend, graph, xp = self._backend, self._batch.graph, self._backend.xp
        taps = [
            *(p.operands or [ran.read] for p, ran in zip(self._probes, self.run.steps, strict=True)),
            [self.run.end],
        ]
        signals, changes = iter(self._signals([value for own in taps for value in own])), self._changes(clean)
        for index, own in enumerate(taps):
            arrived = [next(signals) for _ in own]
            if index < len(graph.steps) and isinstance(step := graph.steps[index], Attention):
                arrived = list(self._by_reader(step, self.run.read(index), arrived))
            rows = xp.stack([xp.reshape(backend.widen(signal), (-1,)) for signal in arrived])
            yield xp.reshape(backend.linear(rows, changes[: graph.reach[index], :], None), (-1,))

    def _changes(self, clean: Run) -> Array:
        """(writers, N * S * width): by how much each moves the stream, from corrupt to clean."""
        backend, graph, corrupt, widen = self._backend, self._batch.graph, self._batch.corrupt, self._backend.widen
        table = self._batch.table()
        for index, step in enumerate([None, *graph.steps], -1):
            if isinstance(step, Attention):
                inner, total = widen(clean.inner(index)) - widen(corrupt.inner(index)), self.run.steps[index].total.data
                written = (step.written(backend, inner, head) for head in range(step.size))
                changes = [step.passed_on(backend, widen(total), change, self._modified) for change in written]
            else:
                changes = [widen(clean.output(index)) - widen(corrupt.output(index))]
            table = self._batch.entered(table, 0 if step is None else graph.first[index], changes)
        return table

    def _by_reader(self, step: Attention, read: Array, arrived: Sequence[Array]) -> Iterator[Array]:
        """From the signals on a layer's operands, (N, H, tokens, D), that on each reader's copy of the stream."""
        tape, batch = self._new_tape(), self._batch
        copy = tape.input(read)
        operands = HeadOperands(tape, step, copy, batch.past, batch.positions)
        for head, side in np.ndindex(step.size, 3):
            made = operands(side, head)
            seeds = [(value, arrived[place][:, head : head + 1, -batch.tail :, :]) for place, value in made.items()]
            yield tape.reverse(self._pass, seeds, [copy]).signals[0]
