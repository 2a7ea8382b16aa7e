"""Scaled dot-product attention for one sample. q, k and v are lists of heads, and a head's rows are tokens."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from headwise_conformance._oracle.rules import (
    Matrix,
    Rule,
    Vector,
    added,
    linear_relevance,
    matmul,
    matmul_relevance,
    softmax,
    softmax_relevance,
    stabilized,
    transposed,
    zeros,
)

Heads = list[Matrix]
Sees = Callable[[int, int, int], bool]  # (query head, query, key)
Factor = Callable[[int, int, int], float]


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
    """`window` counts the query's own key."""
    return around(queries, keys, window and window - 1, 0)


def around(queries: int, keys: int, left: int | None, right: int | None) -> Sees:
    """Each query sees so many keys on either side of the one that it is level with. None is no limit."""

    def sees(head: int, i: int, j: int) -> bool:
        distance = (queries - 1 - i) - (keys - 1 - j)
        return (left is None or -left <= distance) and (right is None or distance <= right)

    return sees


def dropout(rate: float, seed: int, sample: int) -> Factor:
    """What each weight is multiplied by: a hash of the seed and its four indices decides."""

    def factor(head: int, i: int, j: int) -> float:
        state = 0x9E3779B9
        for word in (seed % 2**32, seed // 2**32, sample, head, i, j):
            state ^= word
            for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1)):
                state = (state ^ state // 2**shift) * multiplier % 2**32
        return 0.0 if state < math.floor(rate * 2**32) else 1 / (1 - rate)

    return factor


class Attention:
    """`softmax(scale q k^T + bias) v`. `bias` has a whole (Lq, Lk) matrix for each query head.

    `relative_bias` has a row for each, with the distances from -R to R. A sink is one more score, at the end of a row.
    """

    def __init__(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        *,
        scale: float | None = None,
        sees: Sees | None = None,
        bias: Heads | None = None,
        softcap: float | None = None,
        sinks: Vector | None = None,
        relative_bias: Matrix | None = None,
        dropout: Factor | None = None,
    ) -> None:
        self.q, self.k, self.v, self.bias, self.sinks, self.relative_bias = q, k, v, bias, sinks, relative_bias
        self.scale, self.softcap = 1 / math.sqrt(len(q[0][0])) if scale is None else scale, softcap
        self.shared = [head * len(k) // len(q) for head in range(len(q))]  # the key/value head of each query head
        self.raw = [matmul(q[head], transposed(k[kv])) for head, kv in enumerate(self.shared)]
        self.scores, self.weights = ([zeros(len(q[0]), len(k[0])) for _ in q] for _ in range(2))
        for head, matrix in enumerate(self.scores):
            for i, row in enumerate(matrix):
                for j in range(len(row)):
                    row[j] = sum(self._terms(head, i, j)) if sees is None or sees(head, i, j) else -math.inf
                for j, weight in enumerate(softmax(row + self._sink(head))[: len(row)]):
                    self.weights[head][i][j] = weight * (dropout(head, i, j) if dropout else 1.0)
        self.output = [matmul(self.weights[head], v[kv]) for head, kv in enumerate(self.shared)]

    def relevance(self, relevance: Heads, rule: Rule) -> Shares:
        return Shares(*map(self.shares(relevance, rule).__getitem__, Shares._fields))

    def shares(self, relevance: Heads, rule: Rule) -> dict[str, Any]:
        """The relevance of every operand, by name."""
        per_head: list[Any] = [self._head_relevance(head, arriving, rule) for head, arriving in enumerate(relevance)]
        groups = [[per_head[h] for h, kv in enumerate(self.shared) if kv == own] for own in range(len(self.k))]
        r_k, r_v = ([added(*(parts[index] for parts in group)) for group in groups] for index in (1, 2))
        names = (*Shares._fields, "sinks", "relative_bias")
        return {name: [parts[i] for parts in per_head] for i, name in enumerate(names)} | {"k": r_k, "v": r_v}

    def _terms(self, head: int, i: int, j: int) -> tuple[float, float, float]:
        """Of a score: the scaled and capped matmul, the bias and the relative bias."""
        score = self.scale * self.raw[head][i][j]
        return (
            self.softcap * math.tanh(score / self.softcap) if self.softcap else score,
            self.bias[head][i][j] if self.bias else 0.0,
            self.relative_bias[head][self._column(i, j)] if self.relative_bias else 0.0,
        )

    def _column(self, i: int, j: int) -> int:
        reach = len(self.relative_bias[0]) // 2 if self.relative_bias else 0
        distance = (len(self.q[0]) - 1 - i) - (len(self.k[0]) - 1 - j)
        return reach + max(-reach, min(distance, reach))

    def _sink(self, head: int) -> Vector:
        return [self.sinks[head]] if self.sinks else []

    def _head_relevance(
        self, head: int, relevance: Matrix, rule: Rule
    ) -> tuple[Matrix, Matrix, Matrix, Matrix, float, Vector]:
        q, k, v = self.q[head], self.k[self.shared[head]], self.v[self.shared[head]]
        scores, weights, r_bias = self.scores[head], self.weights[head], zeros(len(q), len(k))
        r_relative = [0.0] * len(self.relative_bias[head] if self.relative_bias else [0.0])
        if rule.hold_gates:  # each channel of v goes through a linear layer whose matrix is the weights
            r_v = transposed(linear_relevance(transposed(v), weights, None, transposed(relevance), rule))
            return zeros(len(q), len(q[0])), zeros(len(k), len(k[0])), r_v, r_bias, 0.0, r_relative
        # A kept weight has the relevance that its scaled form got, and nothing arrives on a sink.
        r_weights, r_v = matmul_relevance(weights, v, relevance, rule.epsilon)
        sink = self._sink(head)
        rows = [softmax_relevance(x + sink, r + [0.0] * len(sink)) for x, r in zip(scores, r_weights, strict=True)]
        r_scores, r_sink = [row[: len(k)] for row in rows], math.fsum(sum(row[len(k) :]) for row in rows)
        if self.bias or self.relative_bias:  # the epsilon rule on the sum of a score's terms
            for i in range(len(q)):
                for j in range(len(k)):
                    if scores[i][j] != -math.inf:
                        share = r_scores[i][j] / stabilized(scores[i][j], rule.epsilon)
                        r_scores[i][j], r_bias[i][j], relative = (term * share for term in self._terms(head, i, j))
                        r_relative[self._column(i, j)] += relative
        r_q, r_k = matmul_relevance(q, transposed(k), r_scores, rule.epsilon)  # the cap hands relevance on
        return r_q, transposed(r_k), r_v, r_bias, r_sink, r_relative
