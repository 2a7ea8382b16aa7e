"""The kernels of a backend. Each default is the plain formula, so a backend gets fast one override at a time."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from headwise.backend._delta_kernels import DeltaRuleKernels
from headwise.backend._formulas.activations import ACTIVATIONS
from headwise.backend._formulas.attention import DenseAttention
from headwise.backend._step import RecordedStep, StepRunner
from headwise.backend._types import Array, AttentionCall, AttentionSignals

_NO_GUARD = nullcontext()


class Backend(DeltaRuleKernels):
    """An array library with kernels. A subclass sets `name` and `xp`, and implements `owns` and `to_numpy`.

    Every kernel keeps these rules:

    - Arguments are already checked. They may have any strides, and are never written to.
    - Sums, scores and statistics are computed in float32 or better.
    - A forward kernel returns the dtype of its input. A reverse kernel returns the dtype of its incoming signal,
      which is float32 when relevance passes through a 16-bit module.
    - A reverse kernel may be called any number of times after one forward.
    """

    def guard(self) -> AbstractContextManager[object]:
        """What surrounds each operation: the place to set the library's modes, or to explain its errors."""
        return _NO_GUARD

    def decoding(self, steps: int) -> AbstractContextManager[object]:
        """What surrounds each one-token step of a generation of up to `steps` tokens: a run of many small kernels."""
        return _NO_GUARD

    def replay(self, step: RecordedStep, steps: int) -> StepRunner | None:
        """What runs the rest of a generation of up to `steps` tokens, or None to leave each step to the modules."""
        return None

    def adopt(self, array: object) -> Array | None:
        """Another library's array on this same device, shared without a copy, or None to go through the host."""
        return None

    # Linear

    # The dtypes of `NarrowWeight` that `linear`, `linear_backward` and `replay` take. A subclass does not inherit them.
    narrow_dtypes: tuple[str, ...] = ()

    def takes_narrow(self, dtype: str) -> bool:
        patched = "linear" in vars(self) or "linear_backward" in vars(self)
        return dtype in vars(type(self)).get("narrow_dtypes", ()) and not patched

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        """`x W^T + b`, for x (..., in) and W (out, in)."""
        xp = self.xp
        y = xp.reshape(self.widen(x), (-1, x.shape[-1])) @ self.widen(weight).mT
        y = y if bias is None else y + self.widen(bias)
        return self.cast(xp.reshape(y, (*x.shape[:-1], -1)), x.dtype)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        """The gradient of x: `grad W`."""
        xp = self.xp
        d_x = xp.reshape(self.widen(grad), (-1, grad.shape[-1])) @ self.widen(weight)
        return self.cast(xp.reshape(d_x, (*grad.shape[:-1], -1)), grad.dtype)

    def fused_linear(self, x: Array, weights: Sequence[Array], biases: Sequence[Array | None]) -> Sequence[Array]:
        """`linear` for each of several layers that read one input, such as those of q, k and v."""
        return [self.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    def fused_linear_backward(self, grads: Sequence[Array], weights: Sequence[Array]) -> Array:
        """The gradient of that input: the sum of `linear_backward` for each."""
        first, *rest = map(self.linear_backward, grads[::-1], weights[::-1])
        return sum(rest, first)

    def linear_weight_backward(self, grad: Array, x: Array) -> Array:
        """The gradient of W: `grad^T x`, summed over the leading axes."""
        rows, inputs = (self.xp.reshape(self.widen(a), (-1, a.shape[-1])) for a in (grad, x))
        return self.cast(rows.mT @ inputs, grad.dtype)

    # Norms: LayerNorm with `center`, RMSNorm without

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        """Normalise the last axis. Also returns `1 / sqrt(variance + eps)`, (..., 1), in float32 or better.

        `weight` may be float32 when x has 16 bits.
        """
        wide = self._centered(self.widen(x), center)
        inverse_std = 1 / self.xp.sqrt(self.xp.mean(wide * wide, axis=-1, keepdims=True) + eps)
        y = wide * inverse_std * self.widen(weight)
        return self.cast(y if bias is None else y + self.widen(bias), x.dtype), inverse_std

    def norm_backward(self, grad: Array, x: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        """The gradient of x."""
        unit = self._centered(self.widen(x), center) * inverse_std
        scaled = self.widen(grad) * self.widen(weight)
        along = self.xp.mean(scaled * unit, axis=-1, keepdims=True)
        return self.cast((self._centered(scaled, center) - unit * along) * inverse_std, grad.dtype)

    def norm_weight_backward(self, grad: Array, x: Array, inverse_std: Array, center: bool) -> Array:
        """The gradient of the weight."""
        unit = self._centered(self.widen(x), center) * inverse_std
        return self.cast(self.sum_to(self.widen(grad) * unit, x.shape[-1:]), grad.dtype)

    def norm_modified_backward(self, grad: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        """The gradient of x with the standard deviation held constant."""
        return self.cast(self._centered(self.widen(grad) * self.widen(weight), center) * inverse_std, grad.dtype)

    def _centered(self, x: Array, center: bool) -> Array:
        return x - self.xp.mean(x, axis=-1, keepdims=True) if center else x

    # RoPE

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        """Rotate the first P pairs of x (..., L, D): `(a, b) -> (a cos - b sin, a sin + b cos)`.

        `cos` and `sin` broadcast to (..., L, P), and are float32 or better. Pair i is channels (2i, 2i + 1) if
        `interleaved`, else (i, i + P). Channels from 2P on pass through.
        """
        xp, wide, pairs = self.xp, self.widen(x), cos.shape[-1]
        width = 2 * pairs
        a, b = (
            (wide[..., 0:width:2], wide[..., 1:width:2]) if interleaved else (wide[..., :pairs], wide[..., pairs:width])
        )
        halves = xp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
        rotated = xp.reshape(halves, (*x.shape[:-1], width))
        return self.cast(rotated if width == x.shape[-1] else xp.concat([rotated, wide[..., width:]], axis=-1), x.dtype)

    def rope_backward(self, grad: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        """The gradient of x: the opposite rotation."""
        return self.rope(grad, cos, -sin, interleaved)

    # Activations: `kind` is "silu", "gelu", "gelu_tanh", "relu", "sigmoid" or "tanh"

    def activation(self, x: Array, kind: str) -> Array:
        """`f(x)`."""
        return self.cast(ACTIVATIONS[kind].value(self, self.widen(x)), x.dtype)

    def activation_backward(self, grad: Array, x: Array, kind: str, modified: bool) -> Array:
        """`grad * f'(x)`, or `grad * f(x) / x` if `modified`."""
        slope = ACTIVATIONS[kind].ratio if modified else ACTIVATIONS[kind].slope
        return self.cast(self.widen(grad) * slope(self, self.widen(x)), grad.dtype)

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        """`f(gate) * up`, for two arrays of one shape."""
        return self.cast(self.activation(self.widen(gate), kind) * self.widen(up), up.dtype)

    def gated_activation_backward(
        self, grad: Array, gate: Array, up: Array, kind: str, modified: bool
    ) -> tuple[Array, Array]:
        """The gradients of gate and up. If `modified`, `f(x) / x` stands for `f'(x)`, and both are halved."""
        wide = self.widen(grad) * 0.5 if modified else self.widen(grad)
        d_gate = self.activation_backward(wide * self.widen(up), gate, kind, modified)
        return self.cast(d_gate, grad.dtype), self.cast(wide * self.activation(self.widen(gate), kind), grad.dtype)

    # Attention

    # The options that this class's own attention kernels follow. A class that overrides one of them names its own, and
    # a call with any other goes to the shared code.
    attention_options: Collection[str] = ("softcap", "sinks", "two_sided", "relative_bias", "dropout")

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        """The output (N, H, Lq, Dv), and anything that this backend's own reverse kernels want back as `saved`.

        `keep` is false when no reverse kernel will follow. A query that sees no key gives zeros.
        """
        return DenseAttention(self, call).output(), None

    def attention_weights(self, call: AttentionCall) -> Array:
        """The softmax weights after any dropout, (N, H, Lq, Lk)."""
        return self.cast(DenseAttention(self, call).kept, call.q.dtype)

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        """The gradients of q, k, v and any sinks, and if wanted those of the biases."""
        return DenseAttention(self, call).backward(grad, want_bias)

    def attention_value_backward(self, grad: Array, call: AttentionCall, out: Array, saved: Any) -> Array:
        """The gradient of v alone, which is all that CP-LRP needs."""
        return self.attention_backward(grad, call, out, saved, False).v

    def attention_relevance(
        self, relevance: Array, call: AttentionCall, out: Array, saved: Any, epsilon: float, want_bias: bool
    ) -> AttentionSignals:
        """Exact AttnLRP: Eq. 15 on both matmuls, Eq. 13 on the softmax, the epsilon rule on the bias."""
        return DenseAttention(self, call).relevance(relevance, out, epsilon, want_bias)
