"""The gated delta rule for one head, and the Gated DeltaNet layer for one sample."""

import math
from itertools import product as each_of
from typing import Any, NamedTuple

from headwise_conformance._oracle.attention import Heads, merge_heads, split_heads
from headwise_conformance._oracle.pointwise import ACTIVATIONS, rms_norm, sigmoid
from headwise_conformance._oracle.rules import (
    Matrix,
    Rule,
    Vector,
    added,
    dot,
    linear,
    linear_relevance,
    matmul,
    stabilized,
    transposed,
    zeros,
)


class Shares(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    initial_state: Matrix


class DeltaRule:
    """Rows of q, k and v are tokens, and the state is (Dk, Dv)."""

    def __init__(
        self,
        q: Matrix,
        k: Matrix,
        v: Matrix,
        log_alpha: Vector,
        beta: Vector,
        initial_state: Matrix,
        *,
        scale: float = 1.0,
        decay_first: bool = True,
    ) -> None:
        self.q, self.k, self.v, self.beta, self.start, self.scale = q, k, v, beta, initial_state, scale
        self.alpha = [math.exp(logarithm) for logarithm in log_alpha]
        self.read = self.alpha if decay_first else [1.0] * len(q)  # how much of the old state the prediction sees
        self.output: Matrix = []
        columns = transposed(initial_state)
        for t in range(len(q)):
            for j, column in enumerate(columns):
                update = beta[t] * (v[t][j] - self.read[t] * dot(column, k[t]))
                columns[j] = [self.alpha[t] * old + key * update for old, key in zip(column, k[t], strict=True)]
            self.output.append([scale * dot(column, q[t]) for column in columns])
        self.final_state = transposed(columns)

    def relevance(self, on_output: Matrix, on_state: Matrix, rule: Rule) -> Shares:
        """Write each result as a sum of products, and hand each product's relevance to its factors."""
        length, key_width, width = len(self.q), len(self.start), len(self.start[0])
        found = Shares(*(zeros(len(a), len(a[0])) for a in (self.q, self.k, self.v, self.start)))
        # Row i of the final state is what the unit query e_i would read after the last token.
        for t, i in each_of(range(length + 1), range(key_width)):
            is_output = t < length
            results, arriving = (self.output[t], on_output[t]) if is_output else (self.final_state[i], on_state[i])
            signal = [r / stabilized(z, rule.epsilon) for r, z in zip(arriving, results, strict=True)]
            to_q, to_k, to_v = (
                (0, 0, 1) if rule.hold_gates else (1 / 4, 1 / 4, 1 / 2) if is_output else (0, 1 / 2, 1 / 2)
            )
            reader, total = [0.0] * key_width, 0.0
            reader[i] = self.scale * self.q[t][i] if is_output else 1.0
            for s in reversed(range(min(t + 1, length))):
                for m, j in each_of(range(key_width), range(width)):
                    term = reader[m] * self.beta[s] * self.k[s][m] * self.v[s][j] * signal[j]
                    found.k[s][m] += to_k * term
                    found.v[s][j] += to_v * term
                    total += term
                reader = matmul([reader], self._transition(s))[0]
            for m, j in each_of(range(key_width), range(width)):
                term = reader[m] * self.start[m][j] * signal[j]
                found.initial_state[m][j] += (1 - to_q) * term
                total += term
            if is_output:
                found.q[t][i] = to_q * total
        return found

    def _transition(self, t: int) -> Matrix:
        """What token t multiplies the old state by."""
        key, erase = self.k[t], self.beta[t] * self.read[t]
        return [[self.alpha[t] * (i == m) - erase * a * b for m, b in enumerate(key)] for i, a in enumerate(key)]


class GatedDelta:
    """`weights` holds the parameters by name. Biases, convolutions, the softplus decay and the gated norm are on where
    it has theirs."""

    def __init__(
        self,
        x: Matrix,
        weights: dict[str, Any],
        heads: int,
        key_heads: int,
        *,
        normalize_queries: bool = False,
        norm_eps: float = 1e-6,
        **options: Any,
    ) -> None:
        self.x, self.weights, self.group = x, weights, heads // key_heads
        q, k, v = (
            split_heads(self._mixed(n), count) for n, count in (("q", key_heads), ("k", key_heads), ("v", heads))
        )
        q, k = _unit(q) if normalize_queries else q, _unit(k)
        decays, strengths = (transposed(self._project(name, x)) for name in ("alpha", "beta"))
        self.rules = [
            DeltaRule(
                q[h // self.group],
                k[h // self.group],
                v[h],
                [self._log_alpha(z, h) for z in decays[h]],
                [sigmoid(z) for z in strengths[h]],
                zeros(len(k[0][0]), len(v[0][0])),
                **options,
            )
            for h in range(heads)
        ]
        self.merged = merge_heads([head.output for head in self.rules])
        if "out_norm.weight" in weights:
            normed = merge_heads([rms_norm(head.output, weights["out_norm.weight"], norm_eps) for head in self.rules])
            rows = zip(self._project("gate", x), normed, strict=True)
            self.merged = [[g * sigmoid(g) * a for g, a in zip(*pair, strict=True)] for pair in rows]
        self.output = self._project("out", self.merged)

    def relevance(self, relevance: Matrix, rule: Rule) -> Matrix:
        r_merged, branches = self._back("out", self.merged, relevance, rule), []
        if "out_norm.weight" in self.weights and not rule.hold_gates:  # half to each factor
            r_merged = [[r / 2 for r in row] for row in r_merged]
            branches.append(self._back("gate", self.x, r_merged, rule))
        for_heads = zip(self.rules, split_heads(r_merged, len(self.rules)), strict=True)
        shares = [head.relevance(r, zeros(len(head.start), len(head.start[0])), rule) for head, r in for_heads]
        for name, group in (("q", self.group), ("k", self.group), ("v", 1)):
            by_head = [getattr(each, name) for each in shares]
            arriving = merge_heads([added(*by_head[h : h + group]) for h in range(0, len(by_head), group)])
            if f"{name}_conv.weight" in self.weights:
                channels = zip(self._channels(name), transposed(arriving), strict=True)
                arriving = transposed([linear_relevance([a], band, None, [r], rule)[0] for (a, band), r in channels])
            branches.append(self._back(name, self.x, arriving, rule))
        return added(*branches)

    def _log_alpha(self, z: float, head: int) -> float:
        if "log_rate" not in self.weights:
            return math.log(sigmoid(z))
        return -math.exp(self.weights["log_rate"][head]) * math.log1p(math.exp(z + self.weights["step_bias"][head]))

    def _channels(self, name: str) -> list[tuple[Vector, Matrix]]:
        """Each channel of a projection along the tokens, with its convolution as a banded matrix."""
        tokens = range(len(self.x))
        return [
            (channel, [[taps[s - t - 1] if t - len(taps) < s <= t else 0.0 for s in tokens] for t in tokens])
            for channel, taps in zip(
                transposed(self._project(name, self.x)), self.weights[f"{name}_conv.weight"], strict=True
            )
        ]

    def _mixed(self, name: str) -> Matrix:
        if f"{name}_conv.weight" not in self.weights:
            return self._project(name, self.x)
        return transposed([[ACTIVATIONS["silu"](dot(a, row)) for row in band] for a, band in self._channels(name)])

    def _project(self, name: str, x: Matrix) -> Matrix:
        return linear(x, self.weights[f"{name}_proj.weight"], self.weights.get(f"{name}_proj.bias"))

    def _back(self, name: str, x: Matrix, relevance: Matrix, rule: Rule) -> Matrix:
        weight, bias = self.weights[f"{name}_proj.weight"], self.weights.get(f"{name}_proj.bias")
        return linear_relevance(x, weight, bias, relevance, rule)


def _unit(heads: Heads) -> Heads:
    return [[[a / math.sqrt(dot(row, row) + 1e-6) for a in row] for row in head] for head in heads]
