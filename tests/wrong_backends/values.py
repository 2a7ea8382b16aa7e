"""Faults in forward values and in gradients."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend, Visibility
from headwise.backend._formulas.attention import DenseAttention
from wrong_backends import wrong


@wrong("forward", "multi_head.plain", stage="context")
class CycledKvHeads(ReferenceBackend):
    def attention(self, call, keep):
        repeats = (1, call.q.shape[1] // call.k.shape[1], 1, 1)
        return super().attention(replace(call, k=np.tile(call.k, repeats), v=np.tile(call.v, repeats)), keep)


@wrong("forward", "multi_head.plain*float32", stage="q_proj")
class LinearOffByATenthOfAPercent(ReferenceBackend):
    def linear(self, x, weight, bias):
        return super().linear(x, weight, bias) * 1.001


@wrong("forward", "multi_head.plain*float64", stage="context")
class Float64InFloat32(ReferenceBackend):
    def attention(self, call, keep):
        q, k, v = (a.astype(np.float32) for a in (call.q, call.k, call.v))
        return super().attention(replace(call, q=q, k=k, v=v), keep)[0].astype(call.q.dtype), None


@wrong("forward", "multi_head.causal/", stage="rope_q")
class RopeLayoutsSwapped(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        return super().rope(x, cos, sin, not interleaved)


@wrong("forward", "multi_head.causal/", stage="q_norm")
class NormIgnoresItsWeight(ReferenceBackend):
    def norm(self, x, weight, bias, eps, center):
        return super().norm(x, np.ones_like(weight), bias, eps, center)


@wrong("gradient", "multi_head.plain/differences", stage="context")
class KeyGradientUnscaled(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        signals = super().attention_backward(grad, call, out, saved, want_bias)
        return signals._replace(k=signals.k / call.scale)


@wrong("gradient", "multi_head.causal/differences", stage="rope_k")
class RopeBackwardTurnsForward(ReferenceBackend):
    def rope_backward(self, grad, cos, sin, interleaved):
        return self.rope(grad, cos, sin, interleaved)


@wrong("gradient", "multi_head.causal/differences", stage="k_norm")
class NormBackwardHoldsTheDeviation(ReferenceBackend):
    def norm_backward(self, grad, x, weight, inverse_std, center):
        return self.norm_modified_backward(grad, weight, inverse_std, center)


@wrong("gradient", "multi_head.plain/differences", stage="out_proj")
class WeightGradientOfTheFirstSample(ReferenceBackend):
    def linear_weight_backward(self, grad, x):
        return super().linear_weight_backward(grad[:1], x[:1])


@wrong("sizes", "kernel.attention/*queries.129")
class OnlineSoftmaxForgetsToRescale(ReferenceBackend):
    """Right up to one tile of keys."""

    def attention(self, call, keep):
        dense = DenseAttention(self, call)
        if call.k.shape[2] <= 128:
            return dense.output(), None
        peak, total, out = -np.inf, 0, 0
        for start in range(0, call.k.shape[2], 128):
            scores = dense.scores[..., start : start + 128]
            peak = np.maximum(peak, scores.max(axis=-1, keepdims=True))
            total = total + np.exp(scores - peak).sum(axis=-1, keepdims=True)
            out = out + np.exp(scores - peak) @ dense.v[:, :, start : start + 128]
        return out / total, None


@wrong("sizes", "kernel.norm/*width.4096")
class NormReadsOneBlockOf1024(ReferenceBackend):
    def norm(self, x, weight, bias, eps, center):
        y, inverse_std = super().norm(x, weight, bias, eps, center)
        _, of_block = super().norm(x[..., :1024], weight[:1024], None, eps, center)
        return y * (of_block / inverse_std), of_block


@wrong("sizes", "kernel.attention/*queries.1+keys.8200")
class SplitDecodeDropsItsTail(ReferenceBackend):
    def attention(self, call, keep):
        if call.q.shape[2] == 1 and (whole := call.k.shape[2] // 512 * 512):
            call = replace(call, k=call.k[:, :, :whole], v=call.v[:, :, :whole])
        return super().attention(call, keep)


@wrong("sizes", "kernel.attention/*width.80")
class ScaleOfThePaddedWidth(ReferenceBackend):
    """It pads widths above 64 to a power of two."""

    def attention(self, call, keep):
        width = call.q.shape[3]
        padded = 1 << (width - 1).bit_length() if width > 64 else width
        return super().attention(replace(call, scale=call.scale * (width / padded) ** 0.5), keep)


@wrong("sizes", "kernel.attention/*width.64")
class InferenceShortcutDropsTheMask(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(call if keep else replace(call, visibility=Visibility()), keep)


@wrong("forward", "kernel.activation.gelu/oracle")
class GeluByItsTanhApproximation(ReferenceBackend):
    def activation(self, x, kind):
        return super().activation(x, "gelu_tanh" if kind == "gelu" else kind)


@wrong("forward", "kernel.layer_norm.small/oracle")
class UnbiasedVariance(ReferenceBackend):
    def norm(self, x, weight, bias, eps, center):
        if not center:
            return super().norm(x, weight, bias, eps, center)
        inverse_std = 1 / np.sqrt(x.var(axis=-1, ddof=1, keepdims=True) + eps)
        return self._centered(x, True) * inverse_std * weight + (0 if bias is None else bias), inverse_std


@wrong("forward", "kernel.rope.half.partial/oracle")
class PartialRopeZeroesTheRest(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        return np.where(np.arange(x.shape[-1]) < 2 * cos.shape[-1], super().rope(x, cos, sin, interleaved), 0)


@wrong("gradient", "kernel.attention.causal.5/differences", stage="context")
class SharedKeyGradientsAveraged(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        signals, group = (
            super().attention_backward(grad, call, out, saved, want_bias),
            call.q.shape[1] // call.k.shape[1],
        )
        return signals._replace(k=signals.k / group, v=signals.v / group)


@wrong("sizes", "kernel.attention/*queries.129")
class BackwardSkipsAShortLastTile(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        whole = grad.shape[2] // 64 * 64 or grad.shape[2]
        grad = np.where(np.arange(grad.shape[2])[:, None] < whole, grad, 0)
        return super().attention_backward(grad, call, out, saved, want_bias)


@wrong("gradient", "kernel.attention.full.5/float32", stage="context")
class QueryGradientOffByATenthOfAPercent(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        signals = super().attention_backward(grad, call, out, saved, want_bias)
        return signals._replace(q=signals.q * 1.001)
