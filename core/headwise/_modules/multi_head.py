"""Multi-head attention (Vaswani et al. 2017), with grouped heads, RoPE, QK-Norm and a key/value cache."""

from headwise._checks import causal_window, finite_number, one_of, switches
from headwise._devices import Device
from headwise._errors import ConfigError
from headwise._modules.cache import Cache, TokenCache
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.layer import SoftmaxLayer, head_sizes
from headwise._modules.linear import Linear
from headwise._modules.norms import RMSNorm
from headwise._modules.rope import RoPE
from headwise._modules.storage import storable
from headwise._ops.attention import AttentionOp
from headwise._ops.elementwise import GateOp
from headwise._ops.layout import last_tokens, merge_heads, split_heads
from headwise._stages import Role
from headwise._tape import Tape, Value
from headwise.backend import Array


@storable
class MultiHeadAttention(SoftmaxLayer):
    """`softmax(scale * q k^T) v` in each head, between input and output projections.

    Args:
        head_dim: the width D of a head; by default `d_model / num_heads`.
        num_kv_heads: query head h reads key/value head `h // (num_heads / num_kv_heads)`.
        rope: the rotation of q and k, if not the default `RoPE()`.
        use_qk_norm: apply an RMSNorm to q and to k, before RoPE.
        window: how many keys a query sees, its own included. It needs `causal`.
        scale: by default `1 / sqrt(D)`.
        bias: whether the projections have biases. `out_bias` overrides it for the output projection.
        use_cache: keep a cache inside the module. It needs `causal`.
        qk_norm_axis: "head" normalises each head by itself, and "all" normalises across the heads.
        qk_norm_eps, qk_norm_offset: the norms' `eps` and `offset`.
        output_gate: multiply the merged heads by `sigmoid(gate_proj(x))`.
    """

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
        window: int | None = None,
        scale: float | None = None,
        bias: bool = True,
        use_cache: bool = False,
        out_bias: bool | None = None,
        qk_norm_axis: str = "head",
        qk_norm_eps: float = 1e-6,
        qk_norm_offset: float = 0.0,
        output_gate: bool = False,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(d_model, causal=causal, use_cache=use_cache, device=device, dtype=dtype)
        switches(use_rope=use_rope, use_qk_norm=use_qk_norm, bias=bias, out_bias=out_bias, output_gate=output_gate)
        self.num_heads, self.num_kv_heads, self.head_dim = head_sizes(self.d_model, num_heads, num_kv_heads, head_dim)
        self.window = causal_window(window, causal)
        self.scale = self.head_dim**-0.5 if scale is None else finite_number("scale", scale)
        self.qk_norm_axis = one_of("qk_norm_axis", qk_norm_axis, ("head", "all"))
        if rope is not None and not (use_rope and isinstance(rope, RoPE)):
            raise ConfigError(f"rope must be a RoPE, and needs use_rope=True; got rope={rope!r}, use_rope={use_rope}")
        self.rope = (rope or RoPE(device=self.backend, dtype=self.dtype)) if use_rope else None
        if self.rope is not None:
            self.rope._turned_width(self.head_dim, "head_dim")

        start = Initializer(self, seed, init).options
        q_width, kv_width = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = Linear(d_model, q_width, bias, **start)
        self.k_proj = Linear(d_model, kv_width, bias, **start)
        self.v_proj = Linear(d_model, kv_width, bias, **start)
        self.out_proj = Linear(q_width, d_model, bias if out_bias is None else out_bias, **start)
        self.q_norm, self.k_norm = (
            RMSNorm(width if qk_norm_axis == "all" else self.head_dim, qk_norm_eps, offset=qk_norm_offset, **start)
            if use_qk_norm
            else None
            for width in (q_width, kv_width)
        )
        self.gate_proj = Linear(d_model, q_width, bias, **start) if output_gate else None

    @property
    def uses_rope(self) -> bool:
        return self.rope is not None

    @property
    def uses_qk_norm(self) -> bool:
        return self.q_norm is not None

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
        x = span.without_pads(tape, x)  # (N, L, d_model)
        asking = last_tokens(tape, x, last)  # (N, Lq, d_model)

        q = tape.run("q_proj", self.q_proj, asking, role=Role.QUERIES)  # (N, Lq, H * D)
        k = tape.run("k_proj", self.k_proj, x, role=Role.KEYS)  # (N, L, Hkv * D)
        v = tape.run("v_proj", self.v_proj, x, role=Role.VALUES)
        q = self._normed_heads(tape, q, self.num_heads, "q_norm", self.q_norm)  # (N, H, Lq, D)
        k = self._normed_heads(tape, k, self.num_kv_heads, "k_norm", self.k_norm)  # (N, Hkv, L, D)
        v = split_heads(tape, v, self.num_kv_heads)
        if self.rope is not None:
            positions = span.positions
            q = tape.run("rope_q", self.rope, q, positions=positions[..., -span.queries :])
            k = tape.run("rope_k", self.rope, k, positions=positions)
        if span.cache is not None:
            k, v = span.cache._extend(tape, span.real_keys, k, v)  # (N, Hkv, cached + L, D)
        context = self._attend(tape, AttentionOp(self.scale, visibility), q, k, v)  # (N, H, Lq, D)
        merged = merge_heads(tape, context)  # (N, Lq, H * D)
        if self.gate_proj is not None:
            merged = tape.apply("gate", GateOp("sigmoid"), tape.run("gate_proj", self.gate_proj, asking), merged)
        return self._project_out(tape, span, self.out_proj, merged)  # (N, Lq, d_model)

    def _normed_heads(self, tape: Tape, x: Value, heads: int, name: str, norm: RMSNorm | None) -> Value:
        if norm is not None and self.qk_norm_axis == "all":
            return split_heads(tape, tape.run(name, norm, x), heads)
        x = split_heads(tape, x, heads)
        return x if norm is None else tape.run(name, norm, x)

    def _cache_layout(self) -> dict[str, object]:
        return {
            "num_kv_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "window": self.window,
            "dtype": self.dtype,
        }

    def _empty_cache(self) -> Cache:
        return TokenCache(self.backend, self._cache_layout(), self.window)
