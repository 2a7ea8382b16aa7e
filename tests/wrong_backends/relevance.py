"""Faults in the relevance rules alone."""

from headwise.backend import ReferenceBackend
from headwise.backend._formulas.attention import DenseAttention
from wrong_backends import wrong


@wrong("relevance", "multi_head.plain/oracle", stage="context")
class ProductRuleWithoutItsTwo(ReferenceBackend):
    class Attention(DenseAttention):
        def _product_rule(self, relevance, a, b, out, epsilon):
            signal = relevance / self.backend.stabilize(out, epsilon)
            return a * (signal @ b.mT), b * (a.mT @ signal)

    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        return self.Attention(self, call).relevance(relevance, out, epsilon, want_bias)
