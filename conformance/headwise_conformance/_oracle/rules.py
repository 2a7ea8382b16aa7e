"""Matrices as lists of rows, and the relevance rules that everything else is made of (Achtibat et al. 2024)."""

import math
from collections.abc import Callable
from itertools import starmap
from operator import mul
from typing import NamedTuple

Vector = list[float]
Matrix = list[Vector]
Shares = Callable[[Vector], Vector]


class Rule(NamedTuple):
    epsilon: float
    hold_gates: bool = False  # CP-LRP
    with_bias: bool = False  # whether denominators include biases


def stabilized(z: float, epsilon: float) -> float:
    return z + epsilon if z >= 0 else z - epsilon


def dot(a: Vector, b: Vector) -> float:
    return math.fsum(starmap(mul, zip(a, b, strict=True)))


def zeros(rows: int, columns: int) -> Matrix:
    return [[0.0] * columns for _ in range(rows)]


def transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def added(*terms: Matrix) -> Matrix:
    """The elementwise sum: what a fork does to the relevance of its branches."""
    return [[math.fsum(cells) for cells in zip(*rows, strict=True)] for rows in zip(*terms, strict=True)]


def matmul(a: Matrix, b: Matrix) -> Matrix:
    columns = transposed(b)
    return [[dot(row, column) for column in columns] for row in a]


def matmul_relevance(a: Matrix, b: Matrix, relevance: Matrix, epsilon: float) -> tuple[Matrix, Matrix]:
    """Eq. 15: each term `a_ij b_jk` gives both of its factors `term / (2 O_ik + eps sign(O_ik))` of `R_ik`."""
    out, r_a, r_b = matmul(a, b), zeros(len(a), len(b)), zeros(len(b), len(b[0]))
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
            share = relevance[t][o] / stabilized(z[t][o], rule.epsilon)
            result[t] = [r + each * w * share for r, each, w in zip(result[t], x[t], weight[o], strict=True)]
    return result


def signed_relevance(row: Vector, weight: Matrix, bias: Vector, relevance: Vector, shares: Shares) -> Vector:
    """One token through a linear layer. `shares` divides an output among its terms, of which the bias is the last."""
    result = [0.0] * len(row)
    for w, b, r in zip(weight, bias, relevance, strict=True):
        for i, share in enumerate(shares([*(x * each for x, each in zip(row, w, strict=True)), b])[:-1]):
            result[i] += share * r
    return result


def _proportional(terms: Vector, epsilon: float) -> Vector:
    return [term / stabilized(math.fsum(terms), epsilon) for term in terms]


def gamma_shares(terms: Vector, gamma: float, epsilon: float) -> Vector:
    """Terms with the sign of their sum count `1 + gamma` times."""
    total = math.fsum(terms)
    return _proportional([term * (1 + gamma) if term * total > 0 else term for term in terms], epsilon)


def alpha_beta_shares(terms: Vector, alpha: float, beta: float, epsilon: float) -> Vector:
    positive = _proportional([max(term, 0.0) for term in terms], epsilon)
    negative = _proportional([min(term, 0.0) for term in terms], epsilon)
    return [alpha * p - beta * n for p, n in zip(positive, negative, strict=True)]


def box_relevance(row: Vector, weight: Matrix, relevance: Vector, low: float, high: float, epsilon: float) -> Vector:
    """Each term counts from the least that it could be, for an input within [low, high]."""
    terms = [[x * w - min(low * w, high * w) for x, w in zip(row, each, strict=True)] for each in weight]
    return [dot(column, relevance) for column in transposed([_proportional(each, epsilon) for each in terms])]
