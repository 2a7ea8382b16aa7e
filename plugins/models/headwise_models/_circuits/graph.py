"""The writers and readers of a model's residual stream, and their names (those of MIB, Mueller et al. 2025)."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import accumulate
from typing import Any, NamedTuple

from headwise import ConfigError
from headwise_models._circuits.head_operands import SIDES, check_reads_through_heads
from headwise_models._circuits.steps import Attention, Step

KINDS = ("nodes", "edges", "neurons", "layers")
_LAYER = re.compile(r"layers\.(0|[1-9]\d{0,8})\.output")
_NEURON = re.compile(r"(m\d+)\.n(0|[1-9]\d{0,17})")


class Part(NamedTuple):
    """A node, an edge, a neuron, or the stream after a layer.

    Attributes:
        writer: its index among the graph's writers.
        step, slot: for an edge, the step that reads and which of its readers. For a neuron, its step and its unit.
            For a layer, its last step.
        token: the one position of the tail at which it is patched, if not at all of them.
    """

    kind: str
    writer: int
    step: int = -1
    slot: int = -1
    token: int | None = None


class Graph:
    """Steps are numbered in the order of a run. The logits read as one more, after the last.

    Attributes:
        writers: their names, from "input" on.
        sources: for each writer, its step (-1 for the input) and its head.
        first: the index of each step's first writer.
        readers, reach: for each step, its readers' names, and how many of the writers come before them.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.writers, self.sources, self.readers = steps, ["input"], [(-1, 0)], list[list[str]]()
        counts = []
        for index, step in enumerate(steps):
            heads = [f"a{step.layer}.h{head}" for head in range(step.size)] if isinstance(step, Attention) else []
            own = heads or [f"m{step.layer}"]
            self.writers += own
            self.sources += [(index, head) for head in range(len(own))]
            self.readers.append([f"{head}<{side}>" for head in heads for side in SIDES] or own)
            counts.append(len(own))
        self.readers.append(["logits"])
        self.first = list(accumulate(counts, initial=1))
        self.reach = [
            *(self.first[index - step.branch.parallel] for index, step in enumerate(steps)),
            len(self.writers),
        ]
        self._writers = {name: index for index, name in enumerate(self.writers)}
        self._readers = {name: (s, r) for s, names in enumerate(self.readers) for r, name in enumerate(names)}

    def names(self, kind: str) -> Iterator[str]:
        """Edges go by step, then by reader, then by writer."""
        if kind == "nodes":
            return iter(self.writers)
        if kind == "layers":
            return (f"layers.{step.layer}.output" for step in self.steps[1::2])
        if kind == "edges":
            readers = ((reader, reach) for own, reach in zip(self.readers, self.reach, strict=True) for reader in own)
            return (f"{writer}->{reader}" for reader, reach in readers for writer in self.writers[:reach])
        return (f"m{s.layer}.n{unit}" for s in self.steps if not isinstance(s, Attention) for unit in range(s.size))

    def check(self, kind: str) -> None:
        """Raise if the model has no parts of this kind."""
        for step in self.steps if kind == "edges" else ():
            if isinstance(step, Attention):
                check_reads_through_heads(step)
        if kind == "neurons" and not any(step.size for step in self.steps[1::2]):
            raise ConfigError("this model has no neurons: each MLP is a layer of experts. Nodes and edges work")

    def parts(self, argument: str, names: Any) -> dict[str, Part]:
        """`names` are all of one kind. One name alone will do, and so will the pairs that `top` gives."""
        if not isinstance(names, Iterable):
            raise ConfigError(f"{argument} must be a list of names such as 'a0.h1' or 'm0->logits', got {names!r:.80}")
        plain = (
            n[0] if isinstance(n, tuple) and len(n) == 2 else n for n in ([names] if isinstance(names, str) else names)
        )
        found = dict(map(self._named, plain))
        kinds = {part.kind: name for name, part in found.items()}
        if len(kinds) > 1:
            raise ConfigError(
                f"{argument} must be all of one kind, but has {' and '.join(f'{k} ({n})' for k, n in kinds.items())}"
            )
        for kind in kinds:
            self.check(kind)
        return found

    def _named(self, name: object) -> tuple[str, Part]:
        if not isinstance(name, str):
            raise ConfigError(f"a part is named by a text such as 'a0.h1' or 'm0->logits', got {name!r:.80}")
        if (layer := _LAYER.fullmatch(name)) and (step := 2 * int(layer[1]) + 1) < len(self.steps):
            return name, Part("layers", self.first[step], step)
        if neuron := _NEURON.fullmatch(name):
            writer = self._find(name, "writer", neuron[1], self._writers)
            step, unit = self.sources[writer][0], int(neuron[2])
            if unit >= (size := self.steps[step].size):
                raise ConfigError(f"there is no neuron {name!r}: {neuron[1]} has {size}, numbered from 0")
            return name, Part("neurons", writer, step, unit)
        source, arrow, sink = name.partition("->")
        writer = self._find(name, "writer", source, self._writers)
        if not arrow:
            return name, Part("nodes", writer)
        step, reader = self._find(name, "reader", sink, self._readers)
        if writer >= self.reach[step]:
            raise ConfigError(f"there is no edge {name!r}: {source} does not come before {sink}")
        return name, Part("edges", writer, step, reader)

    def _find(self, name: str, noun: str, key: str, among: dict[str, Any]) -> Any:
        if key not in among:
            near = ", ".join(get_close_matches(key[:80], among, cutoff=0))
            raise ConfigError(f"{name!r:.80} names no {noun} of this model; the nearest are {near}")
        return among[key]
