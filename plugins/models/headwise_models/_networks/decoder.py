"""The network of a causal language model."""

from collections.abc import Sequence
from typing import Any

from headwise import Cache, ConfigError, Linear, Module, ModuleList
from headwise.ops import AddOp, Padding, Role, Tape, Value
from headwise_models._networks.blocks import BLANK, blank, run_block
from headwise_models._networks.network import Network, lookup, positions_of, without_none


class Decoder(Network):
    """Token embeddings (N, L, width) -> normed hidden states. `positions` is the number of learned ones, if any."""

    replayable = True

    def __init__(
        self, vocabulary: int, width: int, layers: Sequence[Module], norm: Module, *, tied: bool, positions: int = 0
    ) -> None:
        super().__init__()
        self.embedding = blank(vocabulary, width)
        self.position_embedding = blank(positions, width) if positions else None
        self.layers = ModuleList(layers, device=self.backend)
        self.norm = norm
        self.head = Linear(width, vocabulary, False, **BLANK)
        if tied:
            self.head.weight = self.embedding

    def new_caches(self) -> list[Cache] | None:
        """None if a block's attention layer keeps no cache. Each new token then runs with all those before it."""
        makers = [getattr(getattr(block, "attention", None), "new_cache", None) for block in self.layers]
        return [make() for make in makers if make] if all(makers) else None

    def _learned_positions(self, positions: Any) -> Any:
        return self.position_embedding and lookup(self.backend, self.position_embedding.stored, positions)

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Any = None,
        caches: Sequence[Cache] | None = None,
        last: int | None = None,
    ) -> Value:
        """With `last`, only so many final tokens go through the last block."""
        padding = Padding.of(tape.backend, padding_mask, *x.shape[:2])
        if self.position_embedding is not None:
            if caches and padding:
                raise ConfigError("with learned positions, caches do not go with padding_mask")
            positions = positions_of(x, padding) + (caches[0].offset if caches else 0)
            added = tape.by_position(self._learned_positions, positions)
            x = tape.apply("positions", AddOp(), x, added, role=Role.POSITIONS)
        for index, block in enumerate(self.layers):
            cache, final = caches[index] if caches else None, last if index == len(self.layers) - 1 else None
            x = run_block(tape, index, block, x, final, **without_none(padding_mask=padding, cache=cache))
        return tape.run("norm", self.norm, x)
