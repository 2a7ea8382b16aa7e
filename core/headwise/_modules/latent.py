"""Multi-head latent attention (DeepSeek-AI 2024), and its extended-group form."""

from typing import Any

from headwise._checks import check_bools, divides, finite_number, positive_number, whole_number
from headwise._devices import Device
from headwise._errors import ConfigError
from headwise._modules.cache import Cache, TokenCache
from headwise._modules.containers import ModuleList
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.layer import SoftmaxLayer, Span, head_sizes
from headwise._modules.linear import Linear, project_head
from headwise._modules.module import Module
from headwise._modules.norms import RMSNorm
from headwise._modules.rope import RoPE
from headwise._modules.rope_scaling import yarn_gain
from headwise._modules.storage import storable
from headwise._ops.attention import AttentionOp
from headwise._ops.latent import HeadProjectionOp, SharedKeyAttentionOp
from headwise._ops.layout import broadcast, concat, last_tokens, merge_heads, narrow, split_heads
from headwise._stages import Role
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array, Visibility


@storable
class MLA(SoftmaxLayer):
    """Multi-head attention whose keys and values are made from one narrow latent, which is all that a cache holds.

        Q = X Wq        c = X Wdkv        K = c Wuk        V = c Wuv

    Args:
        d_latent: the width of c.
        use_cache: keep a cache inside the module. It needs `causal`.
        out_proj: end with a projection. Without one, `num_heads * value_dim` must be `d_model`.
        rope_dim: further channels of each query and key, which alone are rotated. The heads share one rotary key.
        rope: their rotation, if not the default `RoPE()`.
        head_dim: the unrotated width of a head's query and key; by default `d_model / num_heads`.
        value_dim: the width of a head's value; by default `head_dim`.
        d_query_latent: make Q from a latent of its own, of this width.
        latent_norm: apply an RMSNorm with `norm_eps` to each latent.
        scale: by default `1 / sqrt(head_dim + rope_dim)`, times YaRN's squared gain if `rope` has `mscale_all_dim`.
        bias: whether the projections to the latents, to the rotary key and to the output have biases.
    """

    def __init__(
        self,
        d_model: int,
        d_latent: int,
        num_heads: int,
        *,
        causal: bool = False,
        use_cache: bool = False,
        out_proj: bool = False,
        rope_dim: int = 0,
        rope: RoPE | None = None,
        head_dim: int | None = None,
        value_dim: int | None = None,
        d_query_latent: int | None = None,
        latent_norm: bool = False,
        norm_eps: float = 1e-6,
        scale: float | None = None,
        bias: bool = False,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(d_model, causal=causal, use_cache=use_cache, device=device, dtype=dtype)
        check_bools(out_proj=out_proj, latent_norm=latent_norm, bias=bias)
        self.num_heads, _, self.head_dim = head_sizes(self.d_model, num_heads, None, head_dim)
        self.d_latent, self.rope_dim = whole_number("d_latent", d_latent), whole_number("rope_dim", rope_dim, 0)
        self.value_dim = self.head_dim if value_dim is None else whole_number("value_dim", value_dim)
        self.d_query_latent = q_rank = (
            None if d_query_latent is None else whole_number("d_query_latent", d_query_latent)
        )
        norm_eps, v_width = positive_number("norm_eps", norm_eps), self.num_heads * self.value_dim
        if not out_proj and v_width != self.d_model:
            raise ConfigError(f"num_heads * value_dim ({v_width}) must be d_model ({d_model}), unless out_proj=True")
        if rope is not None and not (self.rope_dim and isinstance(rope, RoPE)):
            raise ConfigError(f"rope must be a RoPE, and needs rope_dim above 0; got rope={rope!r}, {rope_dim=}")
        self.rope = (rope or RoPE(device=self.backend, dtype=self.dtype)) if self.rope_dim else None
        if self.rope is not None:
            self.rope._rotated_width(self.rope_dim, "rope_dim")
        self.scale = self._default_scale() if scale is None else finite_number("scale", scale)

        start = Initializer(self, seed, init).options
        self.q_down_proj = Linear(d_model, q_rank, bias, **start) if q_rank else None
        self.q_norm = RMSNorm(q_rank, norm_eps, **start) if q_rank and latent_norm else None
        self.q_proj = Linear(q_rank or d_model, self.num_heads * (self.head_dim + self.rope_dim), False, **start)
        self.kv_down_proj = Linear(d_model, d_latent, bias, **start)
        self.kv_norm = RMSNorm(d_latent, norm_eps, **start) if latent_norm else None
        self.k_rope_proj = Linear(d_model, rope_dim, bias, **start) if self.rope_dim else None
        self.k_up_proj = self._up_projection(self.num_heads * self.head_dim, start)
        self.v_up_proj = self._up_projection(v_width, start)
        self.out_proj = Linear(v_width, d_model, bias, **start) if out_proj else None

    def _default_scale(self) -> float:
        # With `mscale_all_dim`, RoPE leaves that gain out of cos and sin, so that it can act on every channel here.
        yarn = {} if self.rope is None else self.rope._scaling._values
        gain = yarn_gain(yarn.get("factor", 1.0), yarn.get("mscale_all_dim", 0.0))
        return float(gain**2 / (self.head_dim + self.rope_dim) ** 0.5)

    def _up_projection(self, width: int, start: dict[str, Any]) -> Any:
        return Linear(self.d_latent, width, False, **start)

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Array | None = None,
        mask: Array | None = None,
        cache: Cache | None = None,
        last: int | None = None,
    ) -> Value:
        span = self._span(tape, x, padding_mask, cache, last)
        visibility = self._visibility(tape, span, mask)
        x = span.without_pads(tape, x)

        asking = last_tokens(tape, x, last)
        q = tape.run("q_proj", self.q_proj, self._through(tape, asking, "q_down_proj", "q_norm"), role=Role.QUERIES)
        q = split_heads(tape, q, self.num_heads)  # (N, H, Lq, head_dim + rope_dim)
        entries = self._through(tape, x, "kv_down_proj", "kv_norm")  # (N, L, d_latent)
        if self.rope is not None:
            positions, rotated = span.positions_for(self.rope), narrow(tape, q, 3, self.head_dim, q.shape[3])
            rotated = tape.run("rope_q", self.rope, rotated, positions=positions[..., -span.queries :])
            q = concat(tape, 3, narrow(tape, q, 3, 0, self.head_dim), rotated)
            rotary_key = tape.run("rope_k", self.rope, self._through(tape, x, "k_rope_proj"), positions=positions)
            entries = concat(tape, 2, entries, rotary_key)
        entries = split_heads(tape, entries, 1)  # (N, 1, keys, d_latent + rope_dim)
        attend = self._attend_latent if self._is_decoding(span) else self._attend_expanded
        if span.cache is not None:
            (entries,) = span.cache._extend(tape, span.real_keys, entries)
        merged = merge_heads(tape, attend(tape, visibility, q, entries))  # (N, Lq, H * value_dim)
        return self._project_out(tape, span, self.out_proj, merged)

    def head_operands(self, tape: Tape, x: Value, side: int, head: int, positions: Any) -> dict[int, Value]:
        """As `MultiHeadAttention.head_operands`."""
        latent = self._through(tape, x, *(("kv_down_proj", "kv_norm") if side else ("q_down_proj", "q_norm")))
        pieces = [*self._pieces(("k_up_proj", "v_up_proj")[side - 1]).values()] if side else [self.q_proj]
        found = project_head(tape, pieces, latent, head, self.num_heads)
        if side == 2 or self.rope is None:
            return {side: found}
        own = narrow(tape, found, 3, self.head_dim, found.shape[3]) if side == 0 else None
        rotary = own or split_heads(tape, self._through(tape, x, "k_rope_proj"), 1)
        rotated = tape.run("rope", self.rope, rotary, positions=positions)
        return {side: concat(tape, 3, narrow(tape, found, 3, 0, self.head_dim), rotated)}

    def _attend_expanded(self, tape: Tape, visibility: Visibility, q: Value, entries: Value) -> Value:
        latent = merge_heads(tape, narrow(tape, entries, 3, 0, self.d_latent))  # (N, keys, d_latent)
        k = self._expand(tape, "k_up_proj", latent, Role.KEYS)  # (N, H, keys, head_dim)
        v = self._expand(tape, "v_up_proj", latent, Role.VALUES)  # (N, H, keys, value_dim)
        if self.rope_dim:
            rotary_key = narrow(tape, entries, 3, self.d_latent, entries.shape[3])
            k = concat(tape, 3, k, broadcast(tape, rotary_key, *k.shape[:3], self.rope_dim))
        return self._attend(tape, AttentionOp(self.scale, visibility), q, k, v)

    def _attend_latent(self, tape: Tape, visibility: Visibility, q: Value, entries: Value) -> Value:
        k_up, v_up = ([tape.parameter(p.weight) for p in self._pieces(n).values()] for n in ("k_up_proj", "v_up_proj"))
        plain = narrow(tape, q, 3, 0, self.head_dim)
        absorbed = tape.apply("latent_query", HeadProjectionOp(transposed=False), plain, *k_up)
        if self.rope_dim:
            absorbed = concat(tape, 3, absorbed, narrow(tape, q, 3, self.head_dim, q.shape[3]))
        # The values include the rotary key, which is dropped afterwards: fused kernels copy a narrower v to pad it.
        op = SharedKeyAttentionOp(self.scale, visibility)
        mixed = self._attend(tape, op, absorbed, entries, entries, "latent_context", Role.OTHER)
        mixed = narrow(tape, mixed, 3, 0, self.d_latent)  # (N, H, Lq, d_latent)
        return tape.apply("context", HeadProjectionOp(transposed=True), mixed, *v_up, role=Role.HEADS)

    def _is_decoding(self, span: Span) -> bool:
        """Whether to attend in latent space. A first prompt is cheaper expanded, as it has a query for every key."""
        if span.cache is None or (span.cache.offset == 0 and span.queries > 1):
            return False
        # A projection that a user has swapped for something else cannot be moved across the attention.
        pieces = [*self._pieces("k_up_proj").values(), *self._pieces("v_up_proj").values()]
        return all(type(piece) is Linear and piece.bias is None for piece in pieces)

    def _through(self, tape: Tape, x: Value, *names: str) -> Value:
        """Run those of the named sub-modules that this layer has."""
        for name in names:
            if (module := getattr(self, name)) is not None:
                x = tape.run(name, module, x)
        return x

    def _expand(self, tape: Tape, name: str, latent: Value, role: Role) -> Value:
        parts = [tape.run(stage, piece, latent, role=role) for stage, piece in self._pieces(name).items()]
        return split_heads(tape, concat(tape, 2, *parts) if len(parts) > 1 else parts[0], self.num_heads)

    def _pieces(self, name: str) -> dict[str, Any]:
        """The parts of an up-projection, by their dotted names, in the order of their heads."""
        return {name: getattr(self, name)}

    def _cache_layout(self) -> dict[str, object]:
        return {"d_latent": self.d_latent, "rope_dim": self.rope_dim, "dtype": self.dtype}

    def _empty_cache(self) -> Cache:
        return TokenCache(self.backend, self._cache_layout())


@storable
class EGMLA(MLA):
    """Extended-Group MLA: there is one latent, and each group of heads owns its up-projections.

    Group g has `k_up_proj[g]` and `v_up_proj[g]`, and runs `heads_per_group` heads on its slice of Q. It takes every
    option of `MLA`. (Embedding-Gated MLA, which has the same initials, is another layer.)
    """

    def __init__(
        self,
        d_model: int,
        d_latent: int,
        num_groups: int,
        heads_per_group: int,
        *,
        causal: bool = False,
        use_cache: bool = False,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
        **options: Any,
    ) -> None:
        self.num_groups = whole_number("num_groups", num_groups)
        self.heads_per_group = whole_number("heads_per_group", heads_per_group)
        if options.get("head_dim") is None:
            group_width = divides("num_groups", self.num_groups, "d_model", whole_number("d_model", d_model))
            divides("heads_per_group", self.heads_per_group, "d_model / num_groups", group_width)
        heads = self.num_groups * self.heads_per_group
        options |= {"seed": seed, "init": init, "device": device, "dtype": dtype}
        super().__init__(d_model, d_latent, heads, causal=causal, use_cache=use_cache, **options)

    def _up_projection(self, width: int, start: dict[str, Any]) -> ModuleList[Module]:
        pieces = [Linear(self.d_latent, width // self.num_groups, False, **start) for _ in range(self.num_groups)]
        return ModuleList(pieces, device=self.backend, dtype=self.dtype)

    def _pieces(self, name: str) -> dict[str, Any]:
        return {f"{name}.{group}": piece for group, piece in enumerate(getattr(self, name))}
