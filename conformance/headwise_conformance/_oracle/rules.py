"""Matrices as lists of rows, and the relevance rules that everything else is made of (Achtibat et al. 2024)."""

import math
from typing import NamedTuple

Vector = list[float]
Matrix = list[Vector]


class Rule(NamedTuple):
    epsilon: float
    hold_gates: bool = False  # CP-LRP
    with_bias: bool = False  # whether denominators include biases


def stabilized(z: float, epsilon: float) -> float:
    return z + epsilon if z >= 0 else z - epsilon


def dot(a: Vector, b: Vector) -> float:
    return math.fsum(x * y for x, y in zip(a, b, strict=True))


def zeros(rows: int, columns: int) -> Matrix:
    return [[0.0] * columns for _ in range(rows)]


def transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def added(*terms: Matrix) -> Matrix:
    """The elementwise sum: what a fork does to the relevance of its branches."""
    return [[math.fsum(cells) for cells in zip(*rows, strict=True)] for rows in zip(*terms, strict=True)]


def product(a: Matrix, b: Matrix) -> Matrix:
    columns = transposed(b)
    return [[dot(row, column) for column in columns] for row in a]


def product_relevance(a: Matrix, b: Matrix, relevance: Matrix, epsilon: float) -> tuple[Matrix, Matrix]:
    """Eq. 15: each term `a_ij b_jk` gives both of its factors `term / (2 O_ik + eps sign(O_ik))` of `R_ik`."""
    out, r_a, r_b = product(a, b), zeros(len(a), len(b)), zeros(len(b), len(b[0]))
    for i in range(len(a)):
        for j in range(len(b)):
            for k in range(len(b[0])):
                share = a[i][j] * b[j][k] * relevance[i][k] / stabilized(2 * out[i][k], epsilon)
                r_a[i][j] += share
                r_b[j][k] += share
    return r_a, r_b


def softmax(x: Vector) -> Vector:
    """A score of -inf is masked, and a row of nothing else gives zeros."""
    peak = max(x)
    if peak == -math.inf:
        return [0.0] * len(x)
    powers = [math.exp(score - peak) for score in x]
    total = math.fsum(powers)
    return [power / total for power in powers]


def softmax_relevance(x: Vector, relevance: Vector) -> Vector:
    """Eq. 13: `x_i (R_i - s_i sum_j R_j)`, and 0 at masked scores."""
    s, total = softmax(x), math.fsum(relevance)
    return [0.0 if x[i] == -math.inf else x[i] * (relevance[i] - s[i] * total) for i in range(len(x))]


def linear(x: Matrix, weight: Matrix, bias: Vector | None = None) -> Matrix:
    """`x W^T + b`, for tokens as rows and W as (out, in)."""
    return [[dot(row, w) + (bias[o] if bias else 0.0) for o, w in enumerate(weight)] for row in x]


def linear_relevance(x: Matrix, weight: Matrix, bias: Vector | None, relevance: Matrix, rule: Rule) -> Matrix:
    """The epsilon rule: input i gets `x_i W_oi / stab(z_o)` of `R_o`."""
    z, result = linear(x, weight, bias if rule.with_bias else None), zeros(len(x), len(x[0]))
    for t in range(len(x)):
        for o in range(len(weight)):
            for i in range(len(x[0])):
                result[t][i] += x[t][i] * weight[o][i] * relevance[t][o] / stabilized(z[t][o], rule.epsilon)
    return result
