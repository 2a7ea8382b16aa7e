"""The network of a classifier, and its usual ends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, Linear, Module, ModuleList
from headwise.ops import ActivationOp, AddOp, Padding, Role, Tape, Value, reshape, take
from headwise_models._networks.blocks import BLANK, Part, blank
from headwise_models._networks.network import Network, lookup, positions_of, without_none


class Encoder(Network):
    """Token embeddings or patches -> the hidden state (N, width), or (N, L, width) if `pool` keeps the tokens.

    A network of text has a `vocabulary`. `stem`, each of `layers` and `pool` get `padding_mask` if there are pads.
    """

    def __init__(
        self,
        stem: Module,
        layers: Sequence[Module],
        pool: Module,
        width: int,
        labels: int,
        *,
        vocabulary: int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.stem, self.layers, self.pool = stem, ModuleList(layers, device=self.backend), pool
        self.head = Linear(width, labels, bias, **BLANK)
        if vocabulary:
            self.embedding = blank(vocabulary, width)

    def options(self, ids: NDArray[np.int64], real: NDArray[np.bool_]) -> dict[str, Any]:
        return without_none(positions=self.stem.positions(ids, real)) if isinstance(self.stem, TextStem) else {}

    def wire(
        self, tape: Tape, x: Value, *, padding_mask: Any = None, token_types: Any = None, positions: Any = None
    ) -> Value:
        """`token_types` and `positions` are (N, L) on the host, and go to `stem`."""
        options = without_none(padding_mask=Padding.of(tape.backend, padding_mask, *x.shape[:-1]))
        x = tape.run("stem", self.stem, x, **options, **without_none(token_types=token_types, positions=positions))
        for index, block in enumerate(self.layers):
            x = tape.block(f"layers.{index}", index, block, x, **options)
        return tape.run("pool", self.pool, x, **options)


class TextStem(Part):
    """Adds learned positions, and the embeddings of the token types if there are `types`, and then applies `norm`.

    With a `pad_id`, as in RoBERTa, that is the position of each such token, and the others count on from it.
    """

    def __init__(self, width: int, positions: int, types: int, norm: Module, *, pad_id: int | None = None) -> None:
        super().__init__()
        self._pad_id, self.context_length = pad_id, positions if pad_id is None else positions - pad_id - 1
        if self.context_length < 1:
            raise ConfigError(f"positions start after pad_token_id ({pad_id}), but there are only {positions}")
        self.position_embedding = blank(positions, width)
        self.type_embedding = blank(types, width) if types else None
        self.norm = norm

    def positions(self, ids: NDArray[np.int64], real: NDArray[np.bool_]) -> NDArray[np.int64] | None:
        """None if they do not depend on the ids."""
        if self._pad_id is None:
            return None
        counted = real & (ids != self._pad_id)
        return np.asarray(np.cumsum(counted, axis=1) * counted + self._pad_id)

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Padding | None = None,
        token_types: Any = None,
        positions: Any = None,
    ) -> Value:
        if positions is None:
            positions = positions_of(x, padding_mask) + (0 if self._pad_id is None else self._pad_id + 1)
        added = lookup(tape.backend, self.position_embedding.stored, positions)
        if self.type_embedding is not None:
            types = np.zeros(1, np.int64) if token_types is None else token_types
            added = added + lookup(tape.backend, self.type_embedding.stored, types)
        return tape.run("norm", self.norm, tape.apply("positions", AddOp(), x, Value(added), role=Role.POSITIONS))


class DensePool(Part):
    """`f(dense(x))` on the first token."""

    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.dense, self.activation = Linear(width, width, **BLANK), activation

    def wire(self, tape: Tape, x: Value, *, padding_mask: Padding | None = None) -> Value:
        dense = tape.run("dense", self.dense, first_token(tape, x, padding_mask))
        return tape.apply("activation", ActivationOp(self.activation), dense)


def first_token(tape: Tape, x: Value, padding: Padding | None = None) -> Value:
    """(N, L, width) -> (N, width): each row's first real token."""
    batch, length, width = x.shape
    sources = np.arange(batch) * length + (0 if padding is None else padding.real.argmax(axis=1))
    return take(tape, reshape(tape, x, -1, width, axes=("batch", "width")), 0, sources)
