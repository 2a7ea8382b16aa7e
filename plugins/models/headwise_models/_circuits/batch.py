"""Some rows of a task, with the clean run and the corrupt run that every method starts from."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array
from headwise.ops import Padding, Tape, Value
from headwise.passes import Keep
from headwise_models._circuits.graph import Graph
from headwise_models._circuits.readers import operands
from headwise_models._circuits.steps import Attention, Past, Probe, Ran, Swaps, walk
from headwise_models._circuits.task import Pair
from headwise_models._explaining.reading import Bypass
from headwise_models._explaining.scores import Ask, Floats, Readout, Score, finite_on_host
from headwise_models._networks.blocks import last_tokens
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.network import positions_of
from headwise_models._text.prompts import left_padded


class Run(NamedTuple):
    """The tail of one run: the writer `input`, each step, and the stream that the logits read."""

    input: Value
    steps: list[Ran]
    end: Value

    def read(self, step: int) -> Array:
        return (self.steps[step].read if step < len(self.steps) else self.end).data

    def output(self, step: int) -> Array:
        return (self.steps[step].output if step >= 0 else self.input).data

    def inner(self, step: int) -> Array:
        return (ran := self.steps[step]).inner and ran.inner.data


class Batch:
    """The corrupt run is whole, and leaves what lies before the tail to all the others. `tail` is at least so long."""

    def __init__(self, network: Decoder, readout: Readout, graph: Graph, pairs: Sequence[Pair], tail: int = 1) -> None:
        self.network, self.readout, self.graph, self.backend = network, readout, graph, network.backend
        self.rows, self.tail = len(pairs), max(tail, *(pair.tail for pair in pairs))
        self.asks = [Ask(row, -1, pair.target, pair.contrast) for row, pair in enumerate(pairs)]
        clean, real = left_padded([pair.clean.tolist() for pair in pairs])
        self.length, padding = clean.shape[1], Padding.of(self.backend, real, *real.shape)
        start, kept, normed = self._input(left_padded([pair.corrupt.tolist() for pair in pairs])[0], padding), [], {}
        tape, before = self.tape(), self.length - self.tail

        def output_of(index: int, read: Value) -> Value:
            step = graph.steps[index]
            ran = step.run(tape, read, Past(padding), last=self.tail if index == len(graph.steps) - 2 else None)
            kept.append(ran.tail(self.backend, self.tail))
            if before and isinstance(step, Attention):
                normed[step.layer] = self.backend.copy(ran.normed.data[:, :before, :])
            return ran.output

        end = walk(tape, graph.steps, start, output_of)
        self.corrupt = Run(Value(start.data[:, before:, :]), kept, end)
        self.past, self.positions = Past(padding, normed), positions_of(start, padding)[..., before:]
        self.clean_input: Array = self._input(clean, padding).data[:, before:, :]

    def tape(self) -> Tape:
        return Tape(self.backend, Keep.NOTHING)

    def run(self, tape: Tape, start: Array, probes: Sequence[Probe] | None = None) -> Run:
        """From the tail of the writer `input`, with a probe for each step."""
        source, steps = tape.input(start), list[Ran]()

        def output_of(index: int, read: Value) -> Value:
            steps.append(self.graph.steps[index].run(tape, read, self.past, probes[index] if probes else None))
            return steps[-1].output

        return Run(source, steps, walk(tape, self.graph.steps, source, output_of))

    @cached_property
    def clean(self) -> Run:
        return self.run(self.tape(), self.clean_input)

    def swaps(self, step: Attention, reader: int, copy: Array) -> Swaps:
        """The operands that one of a step's readers makes of its own `copy` of the stream."""
        tape, (head, side) = self.tape(), divmod(reader, 3)
        made = operands(tape, step.block.attention, side, head, step.normed(tape, Value(copy)), self.positions)
        return {(place, head): value.data for place, value in made.items()}

    def table(self) -> Array:
        """Zeros, with a row for each writer that holds one tail of the stream."""
        wide = self.backend.widen(self.clean_input)
        return self.backend.zeros((len(self.graph.writers), math.prod(wide.shape)), wide.dtype)

    def entered(self, table: Array, first: int, tails: Iterable[Array]) -> Array:
        for row, tail in enumerate(tails, first):
            table = self.backend.write_rows(table, row, self.backend.xp.reshape(tail, (1, -1)))
        return table

    def hidden(self, tape: Tape, end: Value) -> Value:
        """What the head reads at the last token, (N, 1, width)."""
        return tape.run("norm", self.network.norm, last_tokens(tape, end, 1))

    def metric(self, end: Array) -> Floats:
        """The metric's sum over the rows, for each copy of the batch in the stream `end`."""
        hidden = self.hidden(self.tape(), Value(end)).data
        by_copy = self.backend.xp.reshape(hidden, (-1, self.rows, hidden.shape[-1]))
        scores, known = self._known
        return np.asarray(sum(self.readout.value_at(s, known[i], by_copy[:, i, :]) for i, s in enumerate(scores)))

    def scores(self, hidden: Array) -> list[Score]:
        return self.readout.scores(hidden, self.asks, "centered")

    @cached_property
    def _known(self) -> tuple[list[Score], Floats]:
        """The corrupt run's scores and hidden states. Any other run's follow from these, without all the logits."""
        hidden = self.hidden(self.tape(), self.corrupt.end).data
        return self.scores(hidden), finite_on_host(self.backend, "hidden states", hidden)[:, 0].astype(np.float64)

    def _input(self, ids: NDArray[np.int64], padding: Padding | None) -> Value:
        """What the first block gets."""
        seen: list[Array] = []

        def skip(index: int, x: Array) -> Array:
            seen.append(x)
            return x

        Bypass(self.backend, skip).run("", self.network, Value(self.network.embed(ids)), padding_mask=padding)
        return Value(seen[0])
