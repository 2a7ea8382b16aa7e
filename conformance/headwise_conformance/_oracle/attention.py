"""Scaled dot-product attention for one sample. q, k and v are lists of heads, and a head's rows are tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

from headwise_conformance._oracle.rules import (
    Matrix,
    Rule,
    added,
    linear_relevance,
    product,
    product_relevance,
    softmax,
    softmax_relevance,
    stabilized,
    transposed,
    zeros,
)

Heads = list[Matrix]
Sees = Callable[[int, int, int], bool]  # (query head, query, key)


class Shares(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    bias: Heads


def split_heads(x: Matrix, count: int) -> Heads:
    width = len(x[0]) // count
    return [[row[head * width : (head + 1) * width] for row in x] for head in range(count)]


def merge_heads(heads: Heads) -> Matrix:
    return [[cell for row in rows for cell in row] for rows in zip(*heads, strict=True)]


def causal(queries: int, keys: int, window: int | None = None) -> Sees:
    """The last query is level with the last key, and sees `window` keys, its own included."""
    return lambda head, i, j: 0 <= (keys - 1 - j) - (queries - 1 - i) < (window or keys)


class Attention:
    """`softmax(scale q k^T + bias) v`. `bias` has a whole (Lq, Lk) matrix for each query head."""

    def __init__(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        *,
        scale: float | None = None,
        sees: Sees | None = None,
        bias: Heads | None = None,
    ) -> None:
        self.q, self.k, self.v, self.bias = q, k, v, bias
        self.scale = 1 / math.sqrt(len(q[0][0])) if scale is None else scale
        self.shared = [head * len(k) // len(q) for head in range(len(q))]  # the key/value head of each query head
        self.raw = [product(q[head], transposed(k[kv])) for head, kv in enumerate(self.shared)]
        self.scores = [zeros(len(q[0]), len(k[0])) for _ in q]
        for head, matrix in enumerate(self.raw):
            for i, row in enumerate(matrix):
                for j, raw in enumerate(row):
                    score = self.scale * raw + (bias[head][i][j] if bias else 0.0)
                    self.scores[head][i][j] = score if sees is None or sees(head, i, j) else -math.inf
        self.weights = [[softmax(row) for row in matrix] for matrix in self.scores]
        self.output = [product(self.weights[head], v[kv]) for head, kv in enumerate(self.shared)]

    def relevance(self, relevance: Heads, rule: Rule) -> Shares:
        per_head = [self._head_relevance(head, arriving, rule) for head, arriving in enumerate(relevance)]
        groups = [[per_head[h] for h, kv in enumerate(self.shared) if kv == own] for own in range(len(self.k))]
        r_k, r_v = ([added(*(parts[index] for parts in group)) for group in groups] for index in (1, 2))
        return Shares([parts[0] for parts in per_head], r_k, r_v, [parts[3] for parts in per_head])

    def _head_relevance(self, head: int, relevance: Matrix, rule: Rule) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        q, k, v = self.q[head], self.k[self.shared[head]], self.v[self.shared[head]]
        scores, weights, r_bias = self.scores[head], self.weights[head], zeros(len(q), len(k))
        if rule.hold_gates:  # each channel of v goes through a linear layer whose matrix is the weights
            r_v = transposed(linear_relevance(transposed(v), weights, None, transposed(relevance), rule))
            return zeros(len(q), len(q[0])), zeros(len(k), len(k[0])), r_v, r_bias
        r_weights, r_v = product_relevance(weights, v, relevance, rule.epsilon)
        r_scores = [softmax_relevance(row, arriving) for row, arriving in zip(scores, r_weights, strict=True)]
        if self.bias:  # the epsilon rule on the sum of the scaled score and the bias
            for i in range(len(q)):
                for j in range(len(k)):
                    if scores[i][j] != -math.inf:
                        share = r_scores[i][j] / stabilized(scores[i][j], rule.epsilon)
                        r_bias[i][j] = self.bias[head][i][j] * share
                        r_scores[i][j] = self.scale * self.raw[head][i][j] * share
        r_q, r_k = product_relevance(q, transposed(k), r_scores, rule.epsilon)
        return r_q, transposed(r_k), r_v, r_bias
