"""The network of a classifier, and how a checkpoint fills it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from headwise._ops.recompute import RecomputeOp

from headwise import Backend, Linear, Module
from headwise._modules.containers import ModuleList
from headwise._modules.padding import Padding
from headwise._ops.gather import NOWHERE, GatherOp
from headwise._ops.layout import reshape
from headwise._tape import Tape, Value
from headwise_models._blocks import BLANK, Part
from headwise_models._checkpoint import Checkpoint, Stored


class Encoder(Part):
    """As a module, it maps token embeddings or patches to the hidden state (N, width) that `head` reads.

    `stem`, each of `layers` and `pool` are given `padding_mask` if there are pads.
    """

    def __init__(self, stem: Module, layers: Sequence[Module], pool: Module, width: int, labels: int) -> None:
        super().__init__()
        self.stem, self.layers, self.pool = stem, ModuleList(layers, device=self.backend), pool
        self.head = Linear(width, labels, **BLANK)

    def _wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Any = None,
        token_types: Any = None,
        recompute: bool = False,
        step: Callable[[], None] = lambda: None,
    ) -> Value:
        """`token_types` is (N, L) on the host, and goes to `stem`. `step` is called after each block."""
        padding = Padding.of(tape.backend, padding_mask, *x.shape[:-1])
        options = {} if padding is None else {"padding_mask": padding}

        def run(name: str, part: Module, tape: Tape, x: Value) -> Value:
            return tape.run(name, part, x, **options)

        x = tape.run("stem", self.stem, x, **options, **({} if token_types is None else {"token_types": token_types}))
        for index, block in enumerate(self.layers):
            wiring = partial(run, f"layers.{index}", block)
            x = tape.apply(None, RecomputeOp(wiring), x) if recompute else wiring(tape, x)
            step()
        return run("pool", self.pool, tape, x)


def first_token(tape: Tape, x: Value, padding: Padding | None = None) -> Value:
    """(N, L, width) -> (N, width): each row's first real token."""
    batch, length, width = x.shape
    sources = np.arange(batch) * length + (0 if padding is None else padding.real.argmax(axis=1))
    readers = np.full((batch * length, 1), NOWHERE)
    readers[sources, 0] = np.arange(batch)
    return tape.apply(None, GatherOp(0, sources, readers), reshape(tape, x, -1, width))


def fill_encoder(
    checkpoint: Checkpoint,
    network: Encoder,
    backend: Backend,
    dtype: str,
    *,
    outer: Mapping[str, str | Stored],
    blocks: Sequence[str],
    inner: Mapping[str, str],
    unused: str,
) -> None:
    """Copy a checkpoint's tensors in. Where a stored name has had several spellings, "|" separates them.

    Args:
        outer: the stored name of a parameter or a module, by its own name.
        blocks: the stored name of each block.
        inner: the same as `outer`, within any block.
        unused: a pattern for the tensors that may be left over.
    """
    known: dict[str, str | Stored] = {"head": "classifier"}
    for index, block in enumerate(blocks):
        for part, stored in inner.items():
            known[f"layers.{index}.{part}"] = "|".join(f"{a}.{b}" for a in block.split("|") for b in stored.split("|"))
    known |= outer
    present = set(checkpoint.tensor_names)

    def locate(name: str) -> str | Stored:
        module, _, kind = name.rpartition(".")
        stored, suffix = (known[name], "") if name in known else (known[module], f".{kind}")
        if isinstance(stored, Stored):
            return stored
        spellings = [spelling + suffix for spelling in stored.split("|")]
        # Checkpoints that came from TensorFlow call a norm's weight and bias gamma and beta.
        spellings += [re.sub(r"(?<=LayerNorm\.)\w+$", "gamma" if kind == "weight" else "beta", s) for s in spellings]
        return next((spelling for spelling in spellings if spelling in present), spellings[0])

    checkpoint._fill(network, locate, unused, backend, dtype)
