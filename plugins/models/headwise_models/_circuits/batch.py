"""Some rows of a task, with the clean run and the corrupt run that every method starts from."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array
from headwise.ops import Keep, Padding, Tape, Value
from headwise_models._arrays import Floats, finite_on_host, left_padded
from headwise_models._circuits.graph import Graph
from headwise_models._circuits.head_operands import HeadOperands
from headwise_models._circuits.steps import Attention, Past, Probe, Ran, Swaps, run_steps
from headwise_models._circuits.task import Pair
from headwise_models._engines.output_layers import LinearOutput
from headwise_models._networks.blocks import last_tokens
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.network import SkipBlocks, positions_of


class Run(NamedTuple):
    """The tail of one run: the writer `input`, each step, the stream at its end, and that before each step."""

    input: Value
    steps: list[Ran]
    end: Value
    streams: list[Value]

    def read(self, step: int) -> Array:
        return (self.steps[step].read if step < len(self.steps) else self.end).data

    def output(self, step: int) -> Array:
        return (self.steps[step].output if step >= 0 else self.input).data

    def inner(self, step: int) -> Array:
        return (ran := self.steps[step]).inner and ran.inner.data


class Batch:
    """The corrupt run is whole, and leaves what lies before the tail to all the others. `tail` is at least so long."""

    def __init__(
        self, network: Decoder, output_layer: LinearOutput, graph: Graph, pairs: Sequence[Pair], tail: int = 1
    ) -> None:
        self.network, self._output_layer, self.graph, self.backend = network, output_layer, graph, network.backend
        self.rows, self.tail = len(pairs), max(tail, *(pair.tail for pair in pairs))
        self._seeds = [pair.seed(row, output_layer.head.out_features) for row, pair in enumerate(pairs)]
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

        end = run_steps(tape, graph.steps, start, output_of)
        self.corrupt = Run(Value(start.data[:, before:, :]), kept, end, [ran.read for ran in kept])
        self.past, self.positions = Past(padding, normed), positions_of(start, padding)[..., before:]
        self.clean_input: Array = self._input(clean, padding).data[:, before:, :]

    def tape(self) -> Tape:
        return Tape(self.backend, Keep.NOTHING)

    def run(self, tape: Tape, start: Array, probes: Sequence[Probe] | None = None) -> Run:
        """From the tail of the writer `input`, with a probe for each step."""
        source, steps, streams = tape.input(start), list[Ran](), list[Value]()

        def output_of(index: int, read: Value) -> Value:
            streams.append(read)
            steps.append(self.graph.steps[index].run(tape, read, self.past, probes[index] if probes else None))
            return steps[-1].output

        return Run(source, steps, run_steps(tape, self.graph.steps, source, output_of), streams)

    @cached_property
    def clean(self) -> Run:
        return self.run(self.tape(), self.clean_input)

    def swaps(self, step: Attention, reader: int, copy: Array) -> Swaps:
        """The operands that one of a step's readers makes of its own `copy` of the stream."""
        tape, (head, side) = self.tape(), divmod(reader, 3)
        made = HeadOperands(tape, step, Value(copy), self.past, self.positions)(side, head)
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
        if self._output_layer.cap is not None:
            logits = (
                finite_on_host(self.backend, "logits", self._output_layer(by_copy[:, s.row, :])) for s in self._seeds
            )
            return np.asarray(
                sum(
                    x @ seed.weights - seed.centered * x.mean(axis=1, dtype=np.float64)
                    for x, seed in zip(logits, self._seeds, strict=True)
                )
            )
        directions, constant = self._linear_metric  # no logits are needed
        return np.asarray(np.tensordot(finite_on_host(self.backend, "hidden states", by_copy), directions) + constant)

    def directions(self, hidden: Array, true_gradient: bool) -> Floats:
        """The metric's signal (N, width) on the hidden states (N, 1, width)."""
        if self._output_layer.cap is None:
            return self._linear_metric[0]
        return np.stack(
            [self._output_layer.direction(seed, hidden[seed.row, 0, :], true_gradient) for seed in self._seeds]
        )

    @cached_property
    def _linear_metric(self) -> tuple[Floats, float]:
        """Without a cap, it is the hidden states' dot product with these directions, plus what the head's bias adds."""
        directions = np.stack([self._output_layer.direction(seed, None, True) for seed in self._seeds])
        if (stored := self._output_layer.head.bias) is None:
            return directions, 0.0
        bias = finite_on_host(self.backend, "weights", stored.data)
        return directions, sum(float(seed.weights @ bias - seed.centered * bias.mean()) for seed in self._seeds)

    def _input(self, ids: NDArray[np.int64], padding: Padding | None) -> Value:
        """What the first block gets."""
        seen: list[Array] = []

        def skip(index: int, x: Array) -> Array:
            seen.append(x)
            return x

        SkipBlocks(self.backend, skip).run("", self.network, Value(self.network.embed(ids)), padding_mask=padding)
        return Value(seen[0])
