"""What the attention layers share: the arguments of a call, padding, and the cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._checks import Window, check_bools, divides, has_shape, score_mask, whole_number
from headwise._devices import Device
from headwise._errors import ConfigError, StateError
from headwise._modules.cache import Cache, TokenCache
from headwise._modules.module import Module
from headwise._modules.padding import Padding, padded_visibility, token_positions
from headwise._modules.rope import RoPE
from headwise._op_type import OpType
from headwise._ops.attention import AttentionOp
from headwise._ops.layout import keep_where
from headwise._stages import Role
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array, Visibility

_CACHE_NEEDS = "causal=True, or memory_dim for cross-attention: otherwise earlier tokens depend on later ones"


def head_sizes(d_model: int, num_heads: int, num_kv_heads: int | None, head_dim: int | None) -> tuple[int, int, int]:
    """H, Hkv and D, checked and with their defaults."""
    heads = whole_number("num_heads", num_heads)
    kv_heads = heads if num_kv_heads is None else whole_number("num_kv_heads", num_kv_heads)
    divides("num_kv_heads", kv_heads, "num_heads", heads)
    width = divides("num_heads", heads, "d_model", d_model) if head_dim is None else whole_number("head_dim", head_dim)
    return heads, kv_heads, width


class AttentionLayer(Module):
    """A module that mixes tokens of width `d_model`. Its `wire` takes `padding_mask`."""

    op_type = OpType.ATTENTION

    def __init__(self, d_model: int, *, device: Device, dtype: str) -> None:
        super().__init__(device=device, dtype=dtype)
        self.d_model = whole_number("d_model", d_model)


@dataclass(frozen=True)
class Span:
    """The tokens of one call. Outputs are wanted for the last `queries` of them."""

    batch: int
    length: int
    queries: int
    padding: Padding | None
    cache: Any

    def without_pads(self, tape: Tape, x: Value) -> Value:
        """Zero the pads of (N, tokens, width), where the tokens are the span's last."""
        if self.padding is None:
            return x
        return keep_where(tape, x, self.padding.kept[:, self.length - x.shape[1] :, :])

    @property
    def positions(self) -> NDArray[np.int64]:
        """(L,) or (N, L). Pads are not counted."""
        return token_positions(self.length, self.padding, 0 if self.cache is None else self.cache._start)

    def positions_for(self, rope: RoPE) -> NDArray[np.int64]:
        """`positions`, once it is sure that `rope` rotates them as it rotated the keys in the cache."""
        positions = self.positions
        if self.cache is not None:
            rope._scaling.check_continues(self.cache._start, positions)
        return positions

    @property
    def asking(self) -> NDArray[np.bool_] | None:
        """Which queries are real, or None if all tokens are."""
        return None if self.padding is None else self.padding.real[:, -self.queries :]

    @property
    def real_keys(self) -> NDArray[np.bool_] | None:
        """Which of the cached and new tokens are real, or None if all are."""
        if isinstance(self.cache, TokenCache):
            return self.cache._real_keys(self.batch, self.length, self.padding)
        return None if self.padding is None else self.padding.real


class SequenceLayer(AttentionLayer):
    """A layer over (N, L, d_model) that can keep a cache when it is causal.

    Its `wire` also takes `cache`, and `last`: a count of final tokens, whose outputs alone are then computed.
    """

    def __init__(self, d_model: int, *, causal: bool, use_cache: bool, device: Device, dtype: str) -> None:
        super().__init__(d_model, device=device, dtype=dtype)
        check_bools(causal=causal, use_cache=use_cache)
        self.causal, self.use_cache = bool(causal), bool(use_cache)
        if use_cache and not self._can_cache:
            raise ConfigError(f"use_cache=True needs {_CACHE_NEEDS}")
        self._own_cache: Cache | None = None

    @property
    def offset(self) -> int:
        """How many tokens the module's own cache has seen."""
        return 0 if self._own_cache is None else self._own_cache.offset

    def clear_cache(self) -> None:
        """Empty the module's own cache."""
        self._own_cache = None

    def new_cache(self) -> Cache:
        """An empty cache for the caller to own and pass as `cache=`."""
        if not self._can_cache:
            raise ConfigError(f"a cache needs {_CACHE_NEEDS}")
        return self._empty_cache()

    @property
    def _can_cache(self) -> bool:
        return self.causal

    def _cache_layout(self) -> dict[str, object]:
        """Whatever two layers must agree on for one to go on with the other's cache."""
        raise NotImplementedError

    def _empty_cache(self) -> Cache:
        raise NotImplementedError

    def _forget(self) -> None:
        super()._forget()
        self.clear_cache()

    def _span(self, tape: Tape, x: Value, padding_mask: object, cache: Cache | None, last: int | None) -> Span:
        """Check the arguments of a call."""
        shape = x.shape
        has_shape("x", shape, "N", "L", self.d_model)
        batch, length, _ = shape
        padding = Padding.of(tape.backend, padding_mask, batch, length)
        if cache is None and self.use_cache:
            cache = self._own_cache or self.new_cache()
            tape.defer(lambda: setattr(self, "_own_cache", cache))
        if cache is not None:
            if not isinstance(cache, Cache) or not self._can_cache:
                raise ConfigError(f"cache must come from new_cache() of a causal layer like this one, got {cache!r}")
            cache._admit(tape, self._cache_layout(), batch, length, padding)
        return Span(batch, length, last or length, padding, cache)

    def _project_out(self, tape: Tape, span: Span, projection: Module | None, merged: Value) -> Value:
        merged = span.without_pads(tape, merged)
        return merged if projection is None else tape.run("out_proj", projection, merged, role=Role.ATTENTION_OUTPUT)


class SoftmaxLayer(SequenceLayer):
    """A sequence layer built on softmax attention. Its `wire` also takes `mask`."""

    num_heads: int
    window: Window = None
    _last_attention: AttentionOp | None = None

    def forward(
        self, x: Array, *, padding_mask: Array | None = None, mask: Array | None = None, cache: Cache | None = None
    ) -> Array:
        """(N, L, d_model) -> (N, L, d_model).

        Args:
            padding_mask: boolean (N, L), true for real tokens, which come out as they would with no pads.
            mask: boolean, true for visible. It broadcasts to (N, H, L, keys), where keys include every cached token.
            cache: from `new_cache()`. The call goes on from the tokens in it, and adds its own.
        """
        return self._forward(x, padding_mask=padding_mask, mask=mask, cache=cache)

    def last_attention_weights(self) -> Array:
        """The softmax weights of the last call, (N, H, L, keys), computed now. Any dropout has been applied."""
        if self._last_attention is None:
            raise StateError("there are no attention weights yet; call the module first, outside inference()")
        return self._last_attention.weights()

    def _forget(self) -> None:
        super()._forget()
        self._last_attention = None

    def _visibility(self, tape: Tape, span: Span, mask: Array | None) -> Visibility:
        if mask is not None:
            keys = span.length + (0 if span.cache is None else span.cache.offset)
            mask = self._own_mask(tape, span, mask, keys)
            if span.cache is not None:
                mask = span.cache._mask_keys(mask, span.batch, span.length)
        return padded_visibility(tape.backend, span.real_keys, span.queries, self.causal, self.window, mask)

    def _own_mask(self, tape: Tape, span: Span, mask: Array, keys: int) -> Array:
        mask = score_mask(mask, tape.backend, (span.batch, self.num_heads, span.queries, keys))
        return tape.backend.copy(mask) if tape.recording else mask  # the caller may refill its own

    def _attend(
        self,
        tape: Tape,
        op: AttentionOp,
        q: Value,
        k: Value,
        v: Value,
        stage: str = "context",
        role: Role = Role.HEADS,
        per_head: tuple[Value | None, ...] = (),
    ) -> Value:
        """The attention itself, remembered for `last_attention_weights`."""
        remembered = op if tape.keeps_everything else None
        tape.defer(lambda: setattr(self, "_last_attention", remembered))
        return tape.apply(stage, op, q, k, v, None, *(per_head if any(per_head) else ()), role=role)
