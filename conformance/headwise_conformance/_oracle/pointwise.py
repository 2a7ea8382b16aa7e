"""What works on one token at a time: norms, RoPE and activations."""

import math
from collections.abc import Callable

from headwise_conformance._oracle.rules import Matrix, Rule, Vector, dot, linear, linear_relevance, zeros


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x >= 0 else math.exp(x) / (1 + math.exp(x))


ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: max(x, 0.0),
    "sigmoid": sigmoid,
    "tanh": math.tanh,
}


def rms_norm(x: Matrix, weight: Vector, eps: float = 1e-6) -> Matrix:
    """Its relevance rule is the identity."""
    return [[a * w / math.sqrt(dot(row, row) / len(row) + eps) for a, w in zip(row, weight, strict=True)] for row in x]


def _layer_norm_matrix(row: Vector, weight: Vector, eps: float) -> Matrix:
    """LayerNorm as a linear map, with this row's standard deviation."""
    width = len(row)
    mean = math.fsum(row) / width
    deviation = math.sqrt(math.fsum((a - mean) ** 2 for a in row) / width + eps)
    return [[((i == o) - 1 / width) * weight[o] / deviation for i in range(width)] for o in range(width)]


def layer_norm(x: Matrix, weight: Vector, bias: Vector | None, eps: float = 1e-5) -> Matrix:
    return [linear([row], _layer_norm_matrix(row, weight, eps), bias)[0] for row in x]


def layer_norm_relevance(
    x: Matrix, weight: Vector, bias: Vector | None, relevance: Matrix, rule: Rule, eps: float = 1e-5
) -> Matrix:
    return [
        linear_relevance([row], _layer_norm_matrix(row, weight, eps), bias, [arriving], rule)[0]
        for row, arriving in zip(x, relevance, strict=True)
    ]


def rotation(cos: Vector, sin: Vector, layout: str, width: int) -> Matrix:
    """The matrix that rotates a pair of channels for each entry of `cos`, and passes later channels through."""
    matrix = zeros(width, width)
    for channel in range(2 * len(cos), width):
        matrix[channel][channel] = 1.0
    for pair, (c, s) in enumerate(zip(cos, sin, strict=True)):
        a, b = (2 * pair, 2 * pair + 1) if layout == "interleaved" else (pair, pair + len(cos))
        matrix[a][a], matrix[a][b], matrix[b][a], matrix[b][b] = c, -s, s, c
    return matrix


def rotated(x: Matrix, cos: Matrix, sin: Matrix, layout: str) -> Matrix:
    return [linear([row], rotation(c, s, layout, len(row)))[0] for row, c, s in zip(x, cos, sin, strict=True)]


class Rope:
    """Row t of a matrix is at position `offset + t`. Channels from `rotary_dim` on pass through."""

    def __init__(
        self, theta: float = 10000.0, layout: str = "interleaved", rotary_dim: int | None = None, offset: int = 0
    ) -> None:
        self.theta, self.layout, self.rotary_dim, self.offset = theta, layout, rotary_dim, offset

    def forward(self, x: Matrix) -> Matrix:
        return [linear([row], self._rotation(t, len(row)))[0] for t, row in enumerate(x)]

    def relevance(self, x: Matrix, relevance: Matrix, rule: Rule) -> Matrix:
        return [
            linear_relevance([row], self._rotation(t, len(row)), None, [relevance[t]], rule)[0]
            for t, row in enumerate(x)
        ]

    def _rotation(self, token: int, width: int) -> Matrix:
        rotary_dim = self.rotary_dim or width
        angles = [(self.offset + token) * self.theta ** (-2 * pair / rotary_dim) for pair in range(rotary_dim // 2)]
        return rotation([math.cos(a) for a in angles], [math.sin(a) for a in angles], self.layout, width)
