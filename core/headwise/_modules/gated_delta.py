"""Gated DeltaNet (Yang et al. 2024), with the options of Qwen3.5."""

from headwise._checks import check_bools, divides, finite_number, one_of, positive_number, whole_number
from headwise._devices import Device
from headwise._modules.cache import Cache
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.layer import SequenceLayer, Span
from headwise._modules.linear import Linear
from headwise._modules.norms import RMSNorm
from headwise._modules.short_convolution import ShortConvolution
from headwise._modules.storage import storable
from headwise._op_type import OpType
from headwise._ops.decay import SigmoidDecayOp, SoftplusDecayOp
from headwise._ops.delta_rule import DeltaRuleOp
from headwise._ops.elementwise import ActivationOp, GateOp
from headwise._ops.layout import broadcast, last_tokens, merge_heads, narrow, permute, reshape, split_heads
from headwise._ops.norm import NormOp
from headwise._stages import Role
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array
from headwise.backend._formulas.activations import ACTIVATIONS

_L2_EPSILON = 1e-6  # inside the root


class StateCache(Cache):
    """The recurrent state, then the last inputs of each convolution. Its size does not depend on the length."""

    def _live(self) -> tuple[Array, ...]:
        return self._arrays


@storable
class GatedDeltaNet(SequenceLayer):
    """The gated delta rule in each head, between input and output projections. It is causal.

    q, k, v and the gates `a = sigmoid(alpha_proj(x))` and `b = sigmoid(beta_proj(x))` come from x, and k is scaled to
    length 1. `functional.gated_delta_rule` gives the recurrence.

    Args:
        key_dim, value_dim: the widths Dk and Dv of one head.
        num_heads: how many states there are, each with its own values and gates.
        decay_first: whether the prediction reads the decayed state.
        use_cache: keep a cache inside the module.
        num_key_heads: head h reads the queries and keys of head `h // (num_heads / num_key_heads)`.
        conv_size: pass q, k and v through a causal convolution over so many tokens, and then `conv_activation`.
        decay: "sigmoid", or "softplus" for `log a = -exp(log_rate) * softplus(alpha_proj(x) + step_bias)`.
        normalize_queries: scale q to length 1 too.
        scale: the factor of the rule's output.
        gated_norm: apply an RMSNorm with `norm_eps` to each head's output, and multiply by `silu(gate_proj(x))`.
        bias: whether the projections have biases.
    """

    op_type = OpType.RECURRENT

    def __init__(
        self,
        d_model: int,
        key_dim: int,
        value_dim: int,
        *,
        num_heads: int = 1,
        decay_first: bool = True,
        use_cache: bool = False,
        num_key_heads: int | None = None,
        conv_size: int | None = None,
        conv_activation: str = "silu",
        decay: str = "sigmoid",
        normalize_queries: bool = False,
        scale: float = 1.0,
        gated_norm: bool = False,
        norm_eps: float = 1e-6,
        bias: bool = False,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(d_model, causal=True, use_cache=use_cache, device=device, dtype=dtype)
        self.key_dim, self.value_dim = whole_number("key_dim", key_dim), whole_number("value_dim", value_dim)
        self.num_heads = whole_number("num_heads", num_heads)
        self.num_key_heads = self.num_heads if num_key_heads is None else whole_number("num_key_heads", num_key_heads)
        divides("num_key_heads", self.num_key_heads, "num_heads", self.num_heads)
        self.conv_size = None if conv_size is None else whole_number("conv_size", conv_size)
        self.conv_activation = one_of("conv_activation", conv_activation, ACTIVATIONS)
        self.decay = one_of("decay", decay, ("sigmoid", "softplus"))
        check_bools(decay_first=decay_first, normalize_queries=normalize_queries, gated_norm=gated_norm)
        self.decay_first, self.normalize_queries = bool(decay_first), bool(normalize_queries)
        self.scale = finite_number("scale", scale)
        positive_number("norm_eps", norm_eps)

        initializer = Initializer(self, seed, init)
        start = initializer.options
        key_width, value_width = self.num_key_heads * self.key_dim, self.num_heads * self.value_dim
        widths = (key_width, key_width, value_width)
        self.q_proj, self.k_proj, self.v_proj = (Linear(d_model, width, bias, **start) for width in widths)
        self.alpha_proj = Linear(d_model, self.num_heads, bias, **start)
        self.beta_proj = Linear(d_model, self.num_heads, bias, **start)
        self.out_proj = Linear(value_width, d_model, bias, **start)
        self.q_conv, self.k_conv, self.v_conv = (
            ShortConvolution(width, self.conv_size, **start) if self.conv_size else None for width in widths
        )
        self.log_rate, self.step_bias = (
            initializer.constant(0.0, self.num_heads) if decay == "softplus" else None for _ in range(2)
        )
        self.gate_proj = Linear(d_model, value_width, bias, **start) if gated_norm else None
        self.out_norm = RMSNorm(self.value_dim, norm_eps, **start) if gated_norm else None

    def forward(self, x: Array, *, padding_mask: Array | None = None, cache: Cache | None = None) -> Array:
        """(N, L, d_model) -> (N, L, d_model).

        Args:
            padding_mask: boolean (N, L), true for real tokens, which come out as they would with no pads.
            cache: from `new_cache()`. The call goes on from the state in it, and leaves its own there.
        """
        return self._forward(x, padding_mask=padding_mask, cache=cache)

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding_mask: Array | None = None,
        cache: Cache | None = None,
        last: int | None = None,
    ) -> Value:
        span = self._span(tape, x, padding_mask, cache, last)
        state, *histories = (span.cache is not None and span.cache._live()) or (None,)
        x = span.without_pads(tape, x)

        (q, k, v), histories = self._project(tape, span, x, histories)
        q = self._key_heads(tape, q, "q_norm" if self.normalize_queries else None)  # (N, H, L, Dk)
        k = self._key_heads(tape, k, "k_norm")
        v = split_heads(tape, v, self.num_heads)  # (N, H, L, Dv)
        log_alpha, beta = self._gates(tape, span, x)  # (N, H, L)
        rule = DeltaRuleOp(self.scale, self.decay_first, gives_state=False)
        before = None if state is None else Value(state)  # (N, H, Dk, Dv)
        context = tape.apply("context", rule, q, k, v, log_alpha, beta, before, role=Role.HEADS)  # (N, H, L, Dv)
        if span.cache is not None:
            tape.defer(lambda: span.cache._hold((rule.final_state, *histories)))
        context = narrow(tape, context, 2, span.length - span.queries, span.length)
        if self.out_norm is not None:
            context = tape.run("out_norm", self.out_norm, context)
        merged = merge_heads(tape, context)  # (N, Lq, H * Dv)
        if self.gate_proj is not None:
            gate = tape.run("gate_proj", self.gate_proj, last_tokens(tape, x, last))
            merged = tape.apply("gate", GateOp("silu"), gate, merged)
        return self._project_out(tape, span, self.out_proj, merged)

    def _project(self, tape: Tape, span: Span, x: Value, histories: list[Array]) -> tuple[list[Value], list[Array]]:
        """q, k and v with their heads merged, and the histories that the convolutions need next."""
        projected: list[Value] = []
        new_histories: list[Array] = []
        parts = (("q", self.q_proj, self.q_conv), ("k", self.k_proj, self.k_conv), ("v", self.v_proj, self.v_conv))
        roles = (Role.QUERIES, Role.KEYS, Role.VALUES)
        for (name, projection, convolution), role, history in zip(parts, roles, histories or [None] * 3, strict=True):
            y = tape.run(f"{name}_proj", projection, x, role=role)
            if convolution is not None:
                y = tape.run(f"{name}_conv", convolution, y, padding=span.padding, history=history, kept=new_histories)
                y = tape.apply(f"{name}_activation", ActivationOp(self.conv_activation), y)
            projected.append(y)
        return projected, new_histories

    def _key_heads(self, tape: Tape, x: Value, norm: str | None) -> Value:
        """(N, L, Hk * Dk) -> (N, H, L, Dk). If `norm` names a stage, each head is scaled to length 1 in it."""
        (batch, length, _), width = x.shape, self.key_dim
        x = split_heads(tape, x, self.num_key_heads)
        axes = x._stage.axes
        if norm is not None:  # an RMSNorm with a constant weight
            weight = tape.backend.widen(tape.backend.zeros((width,), x.data.dtype)) + width**-0.5
            x = tape.apply(norm, NormOp(_L2_EPSILON / width, False), x, Value(weight), None)
        if self.num_key_heads == self.num_heads:
            return x
        x = reshape(tape, x, batch, self.num_key_heads, 1, length, width)
        x = broadcast(tape, x, batch, self.num_key_heads, self.num_heads // self.num_key_heads, length, width)
        return reshape(tape, x, batch, self.num_heads, length, width, axes=axes)

    def _gates(self, tape: Tape, span: Span, x: Value) -> list[Value]:
        """`log a` and `b`, each (N, H, L). Both are 0 at a pad, which so leaves the state alone."""
        z = tape.run("alpha_proj", self.alpha_proj, x)
        if self.decay == "sigmoid":
            log_alpha = tape.apply("log_alpha", SigmoidDecayOp(), z)
        else:
            per_head = tape.parameter(self.log_rate), tape.parameter(self.step_bias)
            log_alpha = tape.apply("log_alpha", SoftplusDecayOp(), z, *per_head)
        beta = tape.apply("beta", ActivationOp("sigmoid"), tape.run("beta_proj", self.beta_proj, x))
        return [permute(tape, span.without_pads(tape, gate), 0, 2, 1) for gate in (log_alpha, beta)]

    def _cache_layout(self) -> dict[str, object]:
        names = ("num_heads", "num_key_heads", "key_dim", "value_dim", "conv_size", "decay_first", "dtype")
        return {name: getattr(self, name) for name in names}

    def _empty_cache(self) -> Cache:
        return StateCache(self.backend, self._cache_layout())
