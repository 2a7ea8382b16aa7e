"""What the networks share, and the one way to start a pass through one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import Linear, Module, ModuleList, Parameter
from headwise.backend import Array, Backend, NarrowWeight
from headwise.ops import Padding, Role, Tape, Value
from headwise.passes import Keep, MarkOp, Observer, Stepper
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


class Feed(NamedTuple):
    """One call of a network: an array for each of its `inputs`, and the keywords of its `wire`."""

    arrays: Sequence[Array]
    options: Mapping[str, Any] = {}


def enter(tape: Tape, network: Network, feed: Feed) -> tuple[list[Value], Value]:
    """Run `network` on `tape`, and return its inputs and its output."""
    sources, marked = [], []
    for index, (name, x) in enumerate(zip(network.inputs, feed.arrays, strict=True)):
        sources.append(tape.input(x, ("batch", *(["tokens"] if x.ndim == 3 else ["rows", "cols"]), "width"), index))
        marked.append(tape.apply(name, MarkOp(), sources[-1], role=Role.EMBEDDING))
    return sources, tape.run("", network, *marked, **feed.options)


def hidden_state(
    network: Network, feed: Feed, observers: Sequence[Observer] = (), step: Callable[[], None] = lambda: None
) -> Array:
    """A forward pass that keeps nothing. `step` is called after each block."""
    tape = Tape(network.backend, Keep.NOTHING, observers, step=step)
    _, output = enter(tape, network, feed)
    tape.commit()
    return output.data


def hidden_states(
    network: Network, source: Sequence[Array], caches: object, count: int, observers: Sequence[Observer] = ()
) -> Stepper:
    """`hidden_state` for the `count` steps of a generation, as a function of the new tokens' embeddings."""

    def wiring(tape: Tape, x: Array) -> Value:
        return enter(tape, network, Feed([*source, x], {"caches": caches, "last": 1}))[1]

    return Stepper(network.backend, wiring, count, observers)


def lookup(backend: Backend, table: Array, index: NDArray[np.integer[Any]]) -> Array:
    """The rows of `table` at `index`, which has any shape."""
    if isinstance(table, NarrowWeight):
        return backend.from_numpy(table.widened(index))
    rows = backend.xp.take(table, backend.from_numpy(index.ravel(), "int64"), axis=0)
    return backend.xp.reshape(rows, (*index.shape, table.shape[1]))


def positions_of(x: Value, padding: Padding | None) -> NDArray[np.int64]:
    """(L,) or (N, L). Pads are not counted."""
    return np.arange(x.shape[1]) if padding is None else padding.positions


def offered(**options: Any) -> dict[str, Any]:
    """Those that are not None, so that a layer need take only what a run really uses."""
    return {name: value for name, value in options.items() if value is not None}
