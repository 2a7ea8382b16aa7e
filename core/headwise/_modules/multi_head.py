"""Multi-head attention (Vaswani et al. 2017), with grouped heads, RoPE, QK-Norm and a key/value cache."""

from typing import Any

import numpy as np

from headwise._checks import (
    Window,
    attention_window,
    check_bools,
    dropout_rate,
    dropout_seed,
    finite_number,
    one_of,
    positive_number,
    whole_number,
    window_band,
)
from headwise._devices import Device
from headwise._errors import ConfigError
from headwise._modules.cache import Cache
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.layer import SoftmaxLayer, Span, head_sizes
from headwise._modules.linear import Linear, project_head, run_projections
from headwise._modules.memory import KeyValueCache, Memory
from headwise._modules.norms import RMSNorm
from headwise._modules.rope import RoPE
from headwise._modules.storage import storable
from headwise._ops.attention import AttentionOp
from headwise._ops.elementwise import GateOp
from headwise._ops.layout import last_tokens, merge_heads, split_heads
from headwise._stages import Role
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array, Dropout, Visibility


@storable
class MultiHeadAttention(SoftmaxLayer):
    """`softmax(scale * q k^T) v` in each head, between input and output projections.

    Args:
        head_dim: the width D of a head; by default `d_model / num_heads`.
        num_kv_heads: query head h reads key/value head `h // (num_heads / num_kv_heads)`.
        rope: the rotation of q and k, if not the default `RoPE()`.
        use_qk_norm: apply an RMSNorm to q and to k, before RoPE.
        window: how many keys a query sees, its own included, which needs `causal`. Or a pair `(left, right)`: the
            query at p sees the keys from `p - left` to `p + right`.
        scale: by default `1 / sqrt(D)`.
        bias: whether the projections have biases. `out_bias` overrides it for the output projection.
        use_cache: keep a cache inside the module. It needs `causal` or `memory_dim`.
        qk_norm_axis: "head" normalises each head by itself, and "all" normalises across the heads.
        qk_norm_eps, qk_norm_offset: the norms' `eps` and `offset`.
        output_gate: multiply the merged heads by `sigmoid(gate_proj(x))`.
        softcap: c, for which a scaled score s becomes `c * tanh(s / c)`.
        sinks: give each head one more score in every softmax, which has no value: the parameter `sinks`.
        dropout: the share of weights to drop in training. With a `seed`, the masks are the same on every backend.
        memory_dim: the width of `memory`, if not `d_model`. With it, a layer that is not causal can cache a memory.
    """

    replayable = True

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        num_kv_heads: int | None = None,
        use_rope: bool = True,
        rope: RoPE | None = None,
        use_qk_norm: bool = False,
        causal: bool = False,
        window: Window = None,
        scale: float | None = None,
        bias: bool = True,
        use_cache: bool = False,
        out_bias: bool | None = None,
        qk_norm_axis: str = "head",
        qk_norm_eps: float = 1e-6,
        qk_norm_offset: float = 0.0,
        output_gate: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
        dropout: float = 0.0,
        memory_dim: int | None = None,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        self.memory_dim = None if memory_dim is None else whole_number("memory_dim", memory_dim)
        super().__init__(d_model, causal=causal, use_cache=use_cache, device=device, dtype=dtype)
        check_bools(use_rope=use_rope, use_qk_norm=use_qk_norm, bias=bias, out_bias=out_bias, output_gate=output_gate)
        check_bools(sinks=sinks)
        self.num_heads, self.num_kv_heads, self.head_dim = head_sizes(self.d_model, num_heads, num_kv_heads, head_dim)
        self.window = attention_window(window, causal)
        self.softcap = None if softcap is None else positive_number("softcap", softcap)
        self.dropout = dropout_rate(dropout)
        self.scale = self.head_dim**-0.5 if scale is None else finite_number("scale", scale)
        self.qk_norm_axis = one_of("qk_norm_axis", qk_norm_axis, ("head", "all"))
        if rope is not None and not (use_rope and isinstance(rope, RoPE)):
            raise ConfigError(f"rope must be a RoPE, and needs use_rope=True; got rope={rope!r}, use_rope={use_rope}")
        self.rope = (rope or RoPE(device=self.backend, dtype=self.dtype)) if use_rope else None
        if self.rope is not None:
            self.rope._rotated_width(self.head_dim, "head_dim")

        initializer = Initializer(self, seed, init)
        start = initializer.options
        q_width, kv_width = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = Linear(d_model, q_width, bias, **start)
        self.k_proj = Linear(self.memory_dim or d_model, kv_width, bias, **start)
        self.v_proj = Linear(self.memory_dim or d_model, kv_width, bias, **start)
        self.out_proj = Linear(q_width, d_model, bias if out_bias is None else out_bias, **start)
        self.q_norm, self.k_norm = (
            RMSNorm(width if qk_norm_axis == "all" else self.head_dim, qk_norm_eps, offset=qk_norm_offset, **start)
            if use_qk_norm
            else None
            for width in (q_width, kv_width)
        )
        self.gate_proj = Linear(d_model, q_width, bias, **start) if output_gate else None
        self.sinks = initializer.constant(0.0, self.num_heads) if sinks else None
        self.seed_dropout(seed if self.dropout else None)

    @property
    def uses_rope(self) -> bool:
        return self.rope is not None

    @property
    def uses_qk_norm(self) -> bool:
        return self.q_norm is not None

    def seed_dropout(self, seed: Seed) -> None:
        """Start the run of dropout masks again. With None, each call draws from the array library's own generator."""
        if seed is not None and not isinstance(seed, np.random.Generator):
            seed = np.random.default_rng(whole_number("seed", seed, 0))
        self._dropout_seeds = None if seed is None else seed.spawn(1)[0]  # which leaves the stream of weights alone

    def forward(
        self,
        x: Array,
        *,
        padding_mask: Array | None = None,
        mask: Array | None = None,
        cache: Cache | None = None,
        memory: Array | None = None,
        memory_padding_mask: Array | None = None,
    ) -> Array:
        """(N, L, d_model) -> (N, L, d_model).

        Args:
            padding_mask: boolean (N, L), true for real tokens, which come out as they would with no pads.
            mask: boolean, true for visible. It broadcasts to (N, H, L, keys), where keys include every cached token.
            cache: from `new_cache()`. The call goes on from the tokens in it, and adds its own.
            memory: (N, S, memory_dim), from which k and v then come, with no RoPE and no causal mask. The reverse
                passes return a pair, for x and for memory. A cache projects it once, and later calls may leave it out.
            memory_padding_mask: boolean (N, S), true for its real tokens.
        """
        crossing = {"memory": memory, "memory_padding_mask": memory_padding_mask}
        given = {name: value for name, value in crossing.items() if value is not None}
        return self._forward(x, padding_mask=padding_mask, mask=mask, cache=cache, **given)

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Array | None = None,
        mask: Array | None = None,
        cache: Cache | None = None,
        last: int | None = None,
        memory: Value | None = None,
        memory_padding_mask: Array | None = None,
        relative_bias: Value | None = None,
    ) -> Value:
        """`relative_bias` is (H, 2R + 1), as `AttentionOp` takes it: a term of the scores for each distance -R to R."""
        span = self._span(tape, x, padding_mask, cache, last)
        other = self._memory(tape, span, memory, memory_padding_mask, relative_bias)
        visibility = self._visibility(tape, span, mask) if other is None else self._seen_of(tape, span, other, mask)
        x = span.without_pads(tape, x)  # (N, L, d_model)
        last_x = last_tokens(tape, x, last)  # (N, Lq, d_model)

        q, k, v = (
            self._own_heads(tape, span, last_x, x) if other is None else self._cross_heads(tape, span, last_x, other)
        )
        op = AttentionOp(self.scale, visibility, softcap=self.softcap, dropout=self._dropout(tape))
        context = self._attend(tape, op, q, k, v, per_head=(tape.parameter(self.sinks), relative_bias))  # (N, H, Lq, D)
        merged = merge_heads(tape, context)  # (N, Lq, H * D)
        if self.gate_proj is not None:
            merged = tape.apply("gate", GateOp("sigmoid"), tape.run("gate_proj", self.gate_proj, last_x), merged)
        return self._project_out(tape, span, self.out_proj, merged)  # (N, Lq, d_model)

    def head_operands(self, tape: Tape, x: Value, side: int, head: int, positions: Any) -> dict[int, Value] | None:
        """One query head's q, k or v (`side` 0, 1 or 2) from tokens (N, S, d_model), without making the other heads'.

        Each is (N, 1, S, D), by its place among the operands; an output gate comes with q, as the fourth. It is None
        where a head cannot be made by itself.
        """
        if self.q_norm is not None and self.qk_norm_axis == "all":
            return None
        projection, norm = ((self.q_proj, self.q_norm), (self.k_proj, self.k_norm), (self.v_proj, None))[side]
        heads = self.num_kv_heads if side else self.num_heads
        found = project_head(tape, [projection], x, head * heads // self.num_heads, heads)
        found = found if norm is None else tape.run("norm", norm, found)
        if self.rope is not None and side < 2:
            found = tape.run("rope", self.rope, found, positions=positions)
        gate = {3: project_head(tape, [self.gate_proj], x, head, heads)} if self.gate_proj and not side else {}
        return {side: found, **gate}

    def _heads(self, tape: Tape, x: Value, source: Value) -> tuple[Value, Value, Value]:
        """q comes from x, and k and v from `source`."""
        keys, values = ("k_proj", self.k_proj, Role.KEYS), ("v_proj", self.v_proj, Role.VALUES)
        if x is source:
            q, k, v = run_projections(tape, x, ("q_proj", self.q_proj, Role.QUERIES), keys, values)
        else:
            q = tape.run("q_proj", self.q_proj, x, role=Role.QUERIES)  # (N, Lq, H * D)
            k, v = run_projections(tape, source, keys, values)  # (N, L, Hkv * D)
        q = self._normed_heads(tape, q, self.num_heads, "q_norm", self.q_norm)  # (N, H, Lq, D)
        k = self._normed_heads(tape, k, self.num_kv_heads, "k_norm", self.k_norm)  # (N, Hkv, L, D)
        return q, k, split_heads(tape, v, self.num_kv_heads)

    def _own_heads(self, tape: Tape, span: Span, x: Value, source: Value) -> tuple[Value, Value, Value]:
        q, k, v = self._heads(tape, x, source)
        if self.rope is not None:
            positions = span.positions_for(self.rope)
            q = tape.run("rope_q", self.rope, q, positions=positions[..., -span.queries :])
            k = tape.run("rope_k", self.rope, k, positions=positions)
        if span.cache is not None:
            k, v = span.cache._extend(tape, span.real_keys, k, v)  # (N, Hkv, cached + L, D)
        return q, k, v

    def _cross_heads(self, tape: Tape, span: Span, x: Value, memory: Memory) -> tuple[Value, Value, Value]:
        if (source := memory.without_pads(tape)) is None:
            q, (k, v) = tape.run("q_proj", self.q_proj, x, role=Role.QUERIES), map(Value, span.cache._live())
            return self._normed_heads(tape, q, self.num_heads, "q_norm", self.q_norm), k, v
        q, k, v = self._heads(tape, x, source)
        if span.cache is not None:
            span.cache._keep(tape, memory, k, v)
        return q, k, v

    def _normed_heads(self, tape: Tape, x: Value, heads: int, name: str, norm: RMSNorm | None) -> Value:
        if norm is not None and self.qk_norm_axis == "all":
            return split_heads(tape, tape.run(name, norm, x), heads)
        x = split_heads(tape, x, heads)
        return x if norm is None else tape.run(name, norm, x)

    def _memory(
        self, tape: Tape, span: Span, memory: Value | None, padding_mask: object, relative_bias: Value | None
    ) -> Memory | None:
        """What the call attends to, checked; or None if that is x itself."""
        cache, width = span.cache, self.memory_dim or self.d_model
        if memory is None and (cache is None or cache._memory is None):
            if padding_mask is not None:
                raise ConfigError("memory_padding_mask needs a memory")
            if width != self.d_model:
                raise ConfigError(f"memory is missing: with memory_dim={width}, k and v cannot come from x")
            if cache is not None and not self.causal:
                raise ConfigError("memory is missing: without causal=True, the cache can only hold a memory")
            return None
        if self.window is not None or relative_bias is not None:
            name = "relative_bias" if self.window is None else f"window={self.window}"
            raise ConfigError(f"{name} cannot apply to a memory, whose tokens are at no distance from those of x")
        recall = Memory.of if cache is None else cache._recall
        return recall(tape, memory, padding_mask, span.batch, width)

    def _seen_of(self, tape: Tape, span: Span, memory: Memory, mask: Array | None) -> Visibility:
        mask = None if mask is None else self._own_mask(tape, span, mask, memory.length)
        return memory.visibility(tape.backend, span.asking, mask)

    def _dropout(self, tape: Tape) -> Dropout | None:
        if not (self.dropout and self.is_training):
            return None
        seeds, rate = self._dropout_seeds, dropout_rate(self.dropout)
        return Dropout(rate, tape.draw(lambda: dropout_seed(seeds and seeds.integers(1 << 63), tape.backend)))

    @property
    def _can_cache(self) -> bool:
        return self.causal or self.memory_dim is not None

    def _cache_layout(self) -> dict[str, object]:
        return {
            "num_kv_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "window": self.window,
            "dtype": self.dtype,
        }

    def _empty_cache(self) -> Cache:
        return KeyValueCache(self.backend, self._cache_layout(), window_band(self.window, self.causal).window)
