"""Faults in forward values and in gradients."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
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
