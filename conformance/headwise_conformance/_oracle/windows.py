"""Shifted windows for one sample, as attention over all tokens in which each pair is asked whether it meets."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

from headwise_conformance._oracle.attention import Attention, merge_heads, split_heads
from headwise_conformance._oracle.rules import Matrix, Rule, added, linear, linear_relevance


@cache
def _places(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    return list(product(*map(range, grid)))


class Windows(NamedTuple):
    """`grid`, `size` and `shift` have an entry for each axis. Tokens are counted row by row."""

    grid: tuple[int, ...]
    size: tuple[int, ...]
    shift: tuple[int, ...]
    mask_wrapped: bool

    def sees(self, head: int, query: int, key: int) -> bool:
        return all(a // side == b // side for a, b, side in self._rolled(query, key))

    def offset(self, query: int, key: int) -> int:
        """The row of the bias table."""
        row = 0
        for a, b, side in self._rolled(query, key):
            row = row * (2 * side - 1) + a % side - b % side + side - 1
        return row

    def _rolled(self, query: int, key: int) -> list[tuple[int, int, int]]:
        """On each axis, where the two land, and the window's side. Under the seam mask, nothing comes round."""
        places, result = _places(self.grid), []
        for a, b, length, side, step in zip(places[query], places[key], self.grid, self.size, self.shift, strict=True):
            filled = length + -length % side
            a, b = (place - step if self.mask_wrapped else (place - step) % filled for place in (a, b))
            result.append((a, b, side))
        return result


class ShiftedWindow:
    """The layer, on tokens as rows. `weights` holds the parameters by name."""

    def __init__(self, x: Matrix, weights: dict[str, Any], heads: int, kv_heads: int, windows: Windows) -> None:
        self.x, self.weights, self.heads = x, weights, heads
        q, k, v = (
            split_heads(linear(x, *self._linear(name)), count)
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        bias, tokens = None, range(len(x))
        if table := weights.get("position_bias"):
            rows = [[table[windows.offset(i, j)] for j in tokens] for i in tokens]
            bias = [[[entry[head] for entry in row] for row in rows] for head in range(heads)]
        self.attention = Attention(q, k, v, sees=windows.sees, bias=bias)
        self.merged = merge_heads(self.attention.output)
        self.output = linear(self.merged, *self._linear("out"))

    def relevance(self, relevance: Matrix, rule: Rule) -> Matrix:
        r_merged = linear_relevance(self.merged, *self._linear("out"), relevance, rule)
        shares = zip("qkv", self.attention.relevance(split_heads(r_merged, self.heads), rule), strict=False)
        return added(*(linear_relevance(self.x, *self._linear(name), merge_heads(r), rule) for name, r in shares))

    def _linear(self, name: str) -> tuple[Matrix, Any]:
        return self.weights[f"{name}_proj.weight"], self.weights.get(f"{name}_proj.bias")
