"""Runs the clean prompts through a circuit. All that is outside it carries its output from the corrupt run."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from headwise.backend import Array
from headwise.ops import Value
from headwise_models._circuits.batch import Batch
from headwise_models._circuits.graph import Graph, Part
from headwise_models._circuits.steps import Attention, Probe, run_steps

Flags = NDArray[np.bool_]


def kept_parts(graph: Graph, parts: Collection[Part]) -> Flags | list[Flags]:
    """A flag for each writer, or for edges an array (readers, writers before them) for each step."""
    if any(part.kind == "nodes" for part in parts):
        return np.isin(np.arange(len(graph.writers)), [part.writer for part in parts])
    kept = [np.zeros((len(own), reach), bool) for own, reach in zip(graph.readers, graph.reach, strict=True)]
    for part in parts:
        kept[part.step][part.slot, part.writer] = True
    return kept


def metric_of(batch: Batch, kept: Flags | list[Flags]) -> float:
    """Summed over the rows."""
    return float(
        batch.metric(_through_edges(batch, kept) if isinstance(kept, list) else _through_nodes(batch, kept))[0]
    )


def _through_nodes(batch: Batch, kept: Flags) -> Array:
    tape, graph, backend = batch.tape(), batch.graph, batch.backend

    def output_of(index: int, read: Value) -> Value:
        own, probe = kept[graph.first[index] : graph.first[index + 1]], None
        if not own.any():
            return batch.corrupt.steps[index].output
        if not own.all():
            other = batch.corrupt.inner(index)
            is_kept = backend.from_numpy(np.repeat(own, other.shape[-1] // len(own)))
            probe = Probe(lambda heads: backend.xp.where(is_kept, heads, other))
        return graph.steps[index].run(tape, read, batch.past, probe).output

    return run_steps(tape, graph.steps, Value(batch.clean_input), output_of).data


def _through_edges(batch: Batch, kept: list[Flags]) -> Array:
    """A reader's copy is the corrupt stream, plus the changes of the writers that it has an edge from."""
    backend, graph, corrupt, widen = batch.backend, batch.graph, batch.corrupt, batch.backend.widen
    table = batch.entered(batch.table(), 0, [widen(batch.clean_input) - widen(corrupt.input.data)])
    for index, step in enumerate(graph.steps):
        if not (readers := np.flatnonzero(kept[index].any(axis=1)).tolist()):
            continue  # it reads, and so writes, just what it did in the corrupt run
        copies = _copies(batch, table, index, kept[index][readers])
        if isinstance(step, Attention):
            swaps = {k: v for i, r in enumerate(readers) for k, v in batch.swaps(step, r, copies[i, ...]).items()}
            inner = step.run(batch.tape(), corrupt.steps[index].read, batch.past, Probe(swaps=swaps)).inner
            change = widen(inner and inner.data) - widen(corrupt.inner(index))
            changes = [step.written(backend, change, head) for head in range(step.size)]
        else:
            changes = [
                widen(step.run(batch.tape(), Value(copies[0, ...]), batch.past).output.data)
                - widen(corrupt.output(index))
            ]
        table = batch.entered(table, graph.first[index], changes)
    return _copies(batch, table, len(graph.steps), kept[-1])[0, ...]


def _copies(batch: Batch, table: Array, reading: int, kept: Flags) -> Array:
    """(readers, N, S, width), for the readers of one step that have these edges."""
    backend, graph, corrupt, stream = batch.backend, batch.graph, batch.corrupt, batch.corrupt.read(reading)

    def summed(flags: Flags, first: int) -> Array:
        weights = backend.from_numpy(flags, backend.dtype_name(table))
        sums = backend.linear_backward(weights, table[first : first + flags.shape[1], :])
        return backend.xp.reshape(sums, (len(flags), *stream.shape))

    plain, copies = kept.copy(), backend.widen(stream)
    for index, step in enumerate(graph.steps[:reading]):
        heads = slice(graph.first[index], graph.first[index + 1])
        if isinstance(step, Attention) and step.after is not None and kept[:, heads].any():
            # These heads reach the stream through a norm, which each reader applies to its own sum of them.
            total, plain[:, heads] = corrupt.steps[index].total.data, False
            mixed = backend.cast(backend.widen(total) + summed(kept[:, heads], heads.start), total.dtype)
            copies = copies + backend.widen(step.finished(backend, mixed)) - backend.widen(corrupt.output(index))
    return backend.cast(copies + summed(plain, 0), stream.dtype)
