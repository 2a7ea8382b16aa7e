"""The network of a causal language model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from headwise._ops.recompute import RecomputeOp
from numpy.typing import NDArray

from headwise import Cache, Linear, Module, Parameter
from headwise._modules.containers import ModuleList
from headwise._modules.padding import Padding, token_positions
from headwise._ops.elementwise import AddOp
from headwise._tape import Tape, Value
from headwise.backend import Array, Backend
from headwise_models._blocks import BLANK, Block, Part


def lookup(backend: Backend, table: Array, index: NDArray[np.integer[Any]]) -> Array:
    """The rows of `table` at `index`, which has any shape."""
    rows = backend.xp.take(table, backend.from_numpy(index.ravel(), "int64"), axis=0)
    return backend.xp.reshape(rows, (*index.shape, table.shape[1]))


class Decoder(Part):
    """As a module, it maps token embeddings (N, L, width) to normed hidden states. `embed` and `head` are its ends."""

    def __init__(
        self, vocabulary: int, width: int, layers: Sequence[Block], norm: Module, *, tied: bool, positions: int = 0
    ) -> None:
        super().__init__()
        self.embedding = Parameter(np.zeros((vocabulary, width), np.float32))
        self.position_embedding = Parameter(np.zeros((positions, width), np.float32)) if positions else None
        self.layers = ModuleList(layers, device=self.backend)
        self.norm = norm
        self.head = Linear(width, vocabulary, False, **BLANK)
        if tied:
            self.head.weight = self.embedding

    def embed(self, ids: NDArray[np.int64]) -> Array:
        return lookup(self.backend, self.embedding.data, ids)

    def new_caches(self) -> list[Cache]:
        return [block.attention.new_cache() for block in self.layers]  # type: ignore[attr-defined]

    def _wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Any = None,
        caches: Sequence[Cache] | None = None,
        last: int | None = None,
        recompute: bool = False,
        step: Callable[[], None] = lambda: None,
    ) -> Value:
        """With `last`, only so many final tokens go through the last block. `step` is called after each block."""
        padding = Padding.of(tape.backend, padding_mask, *x.shape[:2])
        if self.position_embedding is not None:
            positions = token_positions(x.shape[1], padding, caches[0]._start if caches else 0)
            x = tape.apply(
                "positions", AddOp(), x, Value(lookup(tape.backend, self.position_embedding.data, positions))
            )
        for index, block in enumerate(self.layers):
            options = {
                "padding_mask": padding,
                "cache": caches[index] if caches else None,
                "last": last if index == len(self.layers) - 1 else None,
            }
            wiring = partial(_run_block, f"layers.{index}", block, options)
            x = tape.apply(None, RecomputeOp(wiring), x) if recompute else wiring(tape, x)
            step()
        return tape.run("norm", self.norm, x)


def _run_block(name: str, block: Block, options: dict[str, Any], tape: Tape, x: Value) -> Value:
    return tape.run(name, block, x, **options)
