"""What the networks share, and the one way to start a pass through one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headwise import Linear, Module, ModuleList, Parameter
from headwise.backend import Array, Backend, NarrowWeight
from headwise.ops import Keep, MarkOp, Padding, Role, Tape, Value
from headwise_models._networks.blocks import Part


class Network(Part):
    """As a module, it maps token embeddings or patches to the hidden state that `head` reads.

    Its two ends, `embed` and `head`, stay off the tape. `inputs` has a stage's name for each array that `wire` takes.
    `embedding_scale` multiplies the token embeddings, and with a `logit_cap` c, a logit z becomes `c * tanh(z / c)`.
    """

    inputs: ClassVar[tuple[str, ...]] = ("embedding",)
    embedding: Parameter
    layers: ModuleList[Module]
    head: Linear
    embedding_scale = 1.0
    logit_cap: float | None = None
    trial_ids: Sequence[int] = (0, 0)  # a prompt that it can run on, to list its stages

    def embed(self, ids: NDArray[np.int64]) -> Array:
        rows = lookup(self.backend, self.embedding.stored, ids)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def options(self, ids: NDArray[np.int64], real: NDArray[np.bool_]) -> dict[str, Any]:
        """The keywords of `wire` that follow from the ids themselves, which it does not see. Both are (N, L)."""
        return {}


def run_network(
    tape: Tape,
    network: Network,
    arrays: Sequence[Array],
    options: Mapping[str, Any],
    sources: list[Value] | None = None,
) -> Value:
    """Run it on an array for each of its `inputs`. Their values go into `sources` first: a pass may end early."""
    sources, marked = [] if sources is None else sources, []
    for index, x in enumerate(arrays):
        x = tape.backend.widen(x) if tape.backend.mixed_precision else x
        sources.append(tape.input(x, ("batch", *(["tokens"] if x.ndim == 3 else ["rows", "cols"]), "width"), index))
    for name, source in zip(network.inputs, sources, strict=True):
        marked.append(tape.apply(name, MarkOp(), source, role=Role.EMBEDDING))
    return tape.run("", network, *marked, **options)


class SkipBlocks(Tape):
    """Runs what lies before and after a network's blocks. `result(index, input)` takes each block's place."""

    def __init__(self, backend: Backend, result: Callable[[int, Array], Array]) -> None:
        super().__init__(backend, Keep.NOTHING)
        self._result = result

    def block(self, name: str, index: int, module: Any, x: Value, **options: Any) -> Value:
        return Value(self._result(index, x.data))


def lookup(backend: Backend, table: Array, index: NDArray[np.integer[Any]]) -> Array:
    """The rows of `table` at `index`, which has any shape."""
    if isinstance(table, NarrowWeight):
        return backend.from_numpy(table.widened(index))
    rows = backend.xp.take(table, backend.from_numpy(index.ravel(), "int64"), axis=0)
    return backend.xp.reshape(backend.widen(rows) if backend.mixed_precision else rows, (*index.shape, table.shape[1]))


def positions_of(x: Value, padding: Padding | None) -> NDArray[np.int64]:
    """(L,) or (N, L). Pads are not counted."""
    return np.arange(x.shape[1]) if padding is None else padding.positions


def without_none(**options: Any) -> dict[str, Any]:
    """Those that are not None, so that a layer need take only what a run really uses."""
    return {name: value for name, value in options.items() if value is not None}
