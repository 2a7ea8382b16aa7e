"""Patching effects: the model is run with one part taken from the corrupt run.

A patch changes the stream at one step, so its run starts there. Those that start alike run as one batch.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from headwise.backend import Array
from headwise.ops import Value
from headwise_models._arrays import Floats
from headwise_models._circuits.batch import Batch
from headwise_models._circuits.graph import Part
from headwise_models._circuits.steps import Attention, Probe, run_steps

_MOST_TOKENS = 3072  # of the patches in one run


def patching_effects(batch: Batch, parts: Sequence[Part], advance: Callable[[], None]) -> Floats:
    """For each part, the fall in the metric's sum over the rows."""
    found, by_start = np.zeros(len(parts)), defaultdict[int, list[int]](list)
    for index, part in enumerate(parts):
        by_start[_start(batch, part)].append(index)
    (clean,), most = batch.metric(batch.clean.end.data), max(1, _MOST_TOKENS // (batch.rows * batch.length))
    change_of = lru_cache(maxsize=1)(partial(_change, batch))  # the positions of one part follow one another
    for start, indices in by_start.items():
        for group in np.array_split(indices, -(-len(indices) // most)):
            streams = [
                batch.clean.read(start) + _at(batch, change_of(parts[i]._replace(token=None)), parts[i].token)
                for i in group
            ]
            found[group] = clean - batch.metric(_finish(batch, start, streams))
            for _ in group:
                advance()
    return found


def _start(batch: Batch, part: Part) -> int:
    """The first step that reads the stream after the patch has changed it."""
    steps = batch.graph.steps
    start = 1 + (batch.graph.sources[part.writer][0] if part.kind == "nodes" else part.step)
    return min(start + (start < len(steps) and steps[start].branch.parallel), len(steps))


def _finish(batch: Batch, start: int, streams: Sequence[Array]) -> Array:
    tape, steps, past = batch.tape(), batch.graph.steps, batch.past.repeated(batch.backend, len(streams))

    def output_of(index: int, read: Value) -> Value:
        return steps[index].run(tape, read, past, last=1 if index == len(steps) - 2 else None).output

    x = batch.backend.xp.concat([x[:, -1:, :] for x in streams] if start >= len(steps) - 1 else list(streams))
    return run_steps(tape, steps, Value(x), output_of, start).data


def _at(batch: Batch, change: Array, token: int | None) -> Array:
    return (
        change
        if token is None
        else batch.backend.xp.where(batch.backend.arange(0, batch.tail)[:, None] == token, change, 0.0)
    )


def _change(batch: Batch, part: Part) -> Array:
    """What the patch adds to the stream."""
    clean, steps, xp = batch.clean, batch.graph.steps, batch.backend.xp
    if part.kind == "layers":
        return batch.corrupt.read(part.step + 1) - clean.read(part.step + 1)
    if part.kind == "nodes" or part.step == len(steps):
        return _of_writer(batch, part.writer)
    step, read, probe = steps[part.step], clean.read(part.step), None
    if part.kind == "neurons":
        is_patched = batch.backend.arange(0, step.size) == part.slot
        probe = Probe(lambda units: xp.where(is_patched, batch.corrupt.inner(part.step), units))
    elif isinstance(step, Attention):
        probe = Probe(swaps=batch.swaps(step, part.slot, read + _of_writer(batch, part.writer)))
    else:
        read = read + _of_writer(batch, part.writer)
    return step.run(batch.tape(), Value(read), batch.past, probe).output.data - clean.output(part.step)


def _of_writer(batch: Batch, writer: int) -> Array:
    (index, head), clean, corrupt = batch.graph.sources[writer], batch.clean, batch.corrupt
    if index < 0 or not isinstance(step := batch.graph.steps[index], Attention):
        return corrupt.output(index) - clean.output(index)
    change = step.written(batch.backend, corrupt.inner(index) - clean.inner(index), head)
    if step.after is None:
        return change
    return step.finished(batch.backend, clean.steps[index].total.data + change) - clean.output(index)
