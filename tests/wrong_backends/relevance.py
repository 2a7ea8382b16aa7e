"""Faults in the relevance rules alone."""

import numpy as np

from headwise.backend import AttentionSignals, ReferenceBackend
from headwise.backend._formulas.attention import DenseAttention
from wrong_backends import WithFloat16, wrong


@wrong("relevance", "multi_head.plain/oracle", stage="context")
class ProductRuleWithoutItsTwo(ReferenceBackend):
    class Attention(DenseAttention):
        def _matmul_rule(self, relevance, a, b, out, epsilon):
            signal = relevance / self.backend.stabilize(out, epsilon)
            return a * (signal @ b.mT), b * (a.mT @ signal)

    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        return self.Attention(self, call).relevance(relevance, out, epsilon, want_bias)


@wrong("relevance", "zero_denominator")
class SignOfZeroIsZero(ReferenceBackend):
    def stabilize(self, z, epsilon):
        return z + epsilon * np.sign(z)


@wrong("relevance", "zero_denominator")
class SignOfZeroIsNegative(ReferenceBackend):
    def stabilize(self, z, epsilon):
        return np.where(z > 0, z + epsilon, z - epsilon)


@wrong("relevance", "linear/oracle/float32")
class EpsilonWithoutItsSign(ReferenceBackend):
    def stabilize(self, z, epsilon):
        return z + epsilon


@wrong("relevance", "attention.plain/oracle/float32")
class EpsilonInsideTheTwo(ReferenceBackend):
    """`2 (O + eps sign(O))`, which only a large epsilon tells from Eq. 15."""

    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        return super().attention_relevance(relevance, call, out, saved, 2 * epsilon, want_bias)


@wrong("relevance", "attention.plain/oracle", stage="context")
class SoftmaxRuleOnUnscaledScores(ReferenceBackend):
    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        signals = super().attention_relevance(relevance, call, out, saved, epsilon, want_bias)
        return signals._replace(q=signals.q / call.scale, k=signals.k / call.scale)


@wrong("relevance", "conservation_gap", stage="context")
class GapRenormalisedAway(ReferenceBackend):
    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        q, k, v, bias, *_ = super().attention_relevance(relevance, call, out, saved, epsilon, want_bias)
        factor = relevance.sum() / (q.sum() + k.sum() + v.sum())
        return AttentionSignals(q * factor, k * factor, v * factor, bias)


@wrong("relevance", "attention.plain/conserves")
class CpLrpHalvesTheValues(ReferenceBackend):
    def attention_value_backward(self, grad, call, out, saved):
        return super().attention_value_backward(grad, call, out, saved) / 2


@wrong("relevance", "layer_norm.no_bias/conserves")
class LayerNormRuleSkipsTheMean(ReferenceBackend):
    def norm_modified_backward(self, grad, weight, inverse_std, center):
        return super().norm_modified_backward(grad, weight, inverse_std, False)


@wrong("relevance", "silu/identity_rule")
class GatedProductNotHalved(ReferenceBackend):
    def gated_activation_backward(self, grad, gate, up, kind, modified):
        return super().gated_activation_backward(2 * grad if modified else grad, gate, up, kind, modified)


@wrong("relevance", "gelu/identity_rule")
class ActivationRuleUsesTheSlope(ReferenceBackend):
    def activation_backward(self, grad, x, kind, modified):
        return super().activation_backward(grad, x, kind, False)


@wrong("relevance", "kernel.attention.causal.5/float32", stage="context")
class RelevanceOffByATenthOfAPercent(ReferenceBackend):
    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        return super().attention_relevance(relevance * 1.001, call, out, saved, epsilon, want_bias)


@wrong("relevance", "zero_denominator/float16")
class EpsilonAddedInFloat16(WithFloat16):
    def stabilize(self, z, epsilon):
        return self.widen(np.where(z >= 0, z + epsilon, z - epsilon))
