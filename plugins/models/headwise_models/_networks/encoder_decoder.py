"""The network of a model that reads a source with one stack of blocks, and writes with another."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import Cache, Linear, Module, ModuleList, MultiHeadAttention, Parameter
from headwise.ops import AddOp, MultiplyOp, Padding, Role, Tape, Value, permute, take
from headwise_models._networks.blocks import Block, Part, blank, last_tokens, run_block
from headwise_models._networks.network import Network, lookup, positions_of, without_none


class Stack(Part):
    """What surrounds the blocks of an encoder, or those of a decoder.

    Args:
        positions: how many learned positions there are, if any. The first token has the row `first_position`.
        stem_norm, norm: what comes before the first block, and after the last.
        relative_bias, buckets: a table (buckets, heads), and its row for each distance from -R to R.
        scale: multiplies the output.
    """

    embedding: Parameter  # the network's own, of which a checkpoint may hold a copy for each stack

    def __init__(
        self,
        width: int,
        *,
        positions: int = 0,
        first_position: int = 0,
        stem_norm: Module | None = None,
        norm: Module | None = None,
        buckets: NDArray[np.int64] | None = None,
        relative_bias: Parameter | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.position_embedding = blank(first_position + positions, width) if positions else None
        self.stem_norm, self.norm, self.relative_bias = stem_norm, norm, relative_bias
        self._first_position, self._buckets, self._scale = first_position, buckets, scale

    def start(self, tape: Tape, name: str, x: Value, padding: Padding | None, offset: int = 0) -> Value:
        if self.position_embedding is not None:
            rows = positions_of(x, padding) + self._first_position + offset
            added = Value(lookup(tape.backend, self.position_embedding.stored, rows))
            x = tape.apply(f"{name}.positions", AddOp(), x, added, role=Role.POSITIONS)
        return x if self.stem_norm is None else tape.run(f"{name}.stem_norm", self.stem_norm, x)

    def bias_by_distance(self, tape: Tape) -> Value | None:
        """(H, 2R + 1), which every block of the stack adds to its scores."""
        if (table := tape.parameter(self.relative_bias)) is None or self._buckets is None:
            return None
        return permute(tape, take(tape, table, 0, self._buckets), 1, 0)

    def finish(self, tape: Tape, name: str, x: Value) -> Value:
        x = x if self.norm is None else tape.run(f"{name}.norm", self.norm, x)
        if self._scale == 1:
            return x
        scale = Value(tape.backend.from_numpy(np.array([self._scale]), tape.backend.dtype_name(x.data)))
        return tape.apply(f"{name}.scale", MultiplyOp(holds_second=True), x, scale)


class CrossBlock(Block):
    """A decoder's block: self-attention, attention to `memory`, and the MLP, each with a norm and a residual sum.

    A norm comes before its layer, or with `post_norm` after the sum.
    """

    attention: MultiHeadAttention

    def __init__(
        self,
        attention_norm: Module,
        attention: MultiHeadAttention,
        cross_attention_norm: Module,
        cross_attention: MultiHeadAttention,
        mlp_norm: Module,
        mlp: Module,
        *,
        post_norm: bool = False,
    ) -> None:
        super().__init__(attention_norm, attention, mlp_norm, mlp)
        self.cross_attention_norm, self.cross_attention = cross_attention_norm, cross_attention
        self.post_norm = post_norm

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        memory: Value | None = None,
        memory_padding_mask: Padding | None = None,
        memory_cache: Cache | None = None,
        last: int | None = None,
        **options: Any,
    ) -> Value:
        """`options` go to the self-attention."""

        def normed(name: str, x: Value, *, after: bool = False) -> Value:
            return tape.run(name, getattr(self, name), x) if after == self.post_norm else x

        mixed = self.attend(tape, normed("attention_norm", x), last, **options)
        x = tape.apply("attention_residual", AddOp(), last_tokens(tape, x, last), mixed)
        x = normed("attention_norm", x, after=True)
        crossing = without_none(memory=memory, memory_padding_mask=memory_padding_mask, cache=memory_cache)
        query_states = normed("cross_attention_norm", x)
        read = tape.run("cross_attention", self.cross_attention, query_states, role=Role.ATTENTION_OUTPUT, **crossing)
        x = normed("cross_attention_norm", tape.apply("cross_attention_residual", AddOp(), x, read), after=True)
        changed = self.feed_forward(tape, normed("mlp_norm", x))
        if not self.post_norm:
            return tape.apply("output", AddOp(), x, changed, role=Role.BLOCK_OUTPUT)
        x = tape.apply("mlp_residual", AddOp(), x, changed)
        return tape.run("output", self.mlp_norm, x, role=Role.BLOCK_OUTPUT)


class BlockCaches(NamedTuple):
    """What a decoder's block has seen: its own earlier tokens, and the source."""

    own: Cache
    memory: Cache


class EncoderDecoder(Network):
    """The embeddings of a source (N, S, width) and of the decoder's tokens (N, T, width) -> the decoder's states.

    `layers` are the encoder's blocks and then the decoder's, so that one index names a block of either.
    """

    inputs: ClassVar[tuple[str, ...]] = ("embedding", "decoder_embedding")

    def __init__(
        self,
        vocabulary: int,
        width: int,
        encoder: Stack,
        encoder_layers: Sequence[Module],
        decoder: Stack,
        decoder_layers: Sequence[CrossBlock],
        head: Linear,
        *,
        embedding_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.embedding = encoder.embedding = decoder.embedding = blank(vocabulary, width)
        self.encoder, self.decoder, self.head = encoder, decoder, head
        self.layers = ModuleList([*encoder_layers, *decoder_layers], device=self.backend)
        self.encoder_depth, self.embedding_scale = len(encoder_layers), embedding_scale

    def new_caches(self) -> list[BlockCaches]:
        blocks = (block for block in self.layers if isinstance(block, CrossBlock))
        return [BlockCaches(block.attention.new_cache(), block.cross_attention.new_cache()) for block in blocks]

    def wire(
        self,
        tape: Tape,
        x: Value,
        y: Value,
        *,
        padding_mask: Any = None,
        decoder_padding_mask: Any = None,
        caches: Sequence[BlockCaches] | None = None,
        last: int | None = None,
    ) -> Value:
        """Once `caches` hold the source, the encoder does not run again. `last` is as in `Decoder`."""
        source_pads = Padding.of(tape.backend, padding_mask, *x.shape[:2])
        pads = Padding.of(tape.backend, decoder_padding_mask, *y.shape[:2], name="decoder_padding_mask")
        offset = caches[0].own.offset if caches else 0
        memory = None if offset else self._encode(tape, x, source_pads)
        y = self.decoder.start(tape, "decoder", y, pads, offset)
        shared = without_none(memory=memory, memory_padding_mask=source_pads, padding_mask=pads)
        shared |= without_none(relative_bias=self.decoder.bias_by_distance(tape))
        for index in range(self.encoder_depth, len(self.layers)):
            own, crossing = caches[index - self.encoder_depth] if caches else (None, None)
            final, options = (
                last if index == len(self.layers) - 1 else None,
                without_none(cache=own, memory_cache=crossing),
            )
            y = run_block(tape, index, self.layers[index], y, final, **shared, **options)
        return self.decoder.finish(tape, "decoder", y)

    def _encode(self, tape: Tape, x: Value, padding: Padding | None) -> Value:
        x = self.encoder.start(tape, "encoder", x, padding)
        options = without_none(padding_mask=padding, relative_bias=self.encoder.bias_by_distance(tape))
        for index in range(self.encoder_depth):
            x = tape.block(f"layers.{index}", index, self.layers[index], x, **options)
        return self.encoder.finish(tape, "encoder", x)
