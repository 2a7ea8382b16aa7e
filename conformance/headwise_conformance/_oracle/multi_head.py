"""The multi-head attention layer for one sample."""

from collections.abc import Sequence
from typing import Any

from headwise_conformance._oracle.attention import Attention, Heads, around, causal, merge_heads, split_heads
from headwise_conformance._oracle.pointwise import Rope, rms_norm, sigmoid
from headwise_conformance._oracle.rules import Matrix, Rule, added, linear, linear_relevance


class MultiHead:
    """`weights` holds the parameters by name. Biases, QK-Norm, sinks and the output gate are on where it has theirs.

    `sides` is a two-sided window. With a `memory`, k and v come from it, and `real` says which of its tokens are seen.
    """

    def __init__(
        self,
        x: Matrix,
        weights: dict[str, Any],
        heads: int,
        kv_heads: int,
        *,
        rope: Rope | None = None,
        is_causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        norm_across_heads: bool = False,
        norm_offset: float = 0.0,
        softcap: float | None = None,
        sides: tuple[int, int] | None = None,
        memory: Matrix | None = None,
        real: Sequence[bool] = (),
    ) -> None:
        self.x, self.weights, self.rope, self.memory = x, weights, rope, memory
        self.inputs = {"q": x, "k": memory or x, "v": memory or x}

        def normed_heads(name: str, count: int) -> Heads:
            projected = self._project(f"{name}_proj", self.inputs[name])
            if f"{name}_norm.weight" not in weights:
                return split_heads(projected, count)
            gain = [norm_offset + w for w in weights[f"{name}_norm.weight"]]
            if norm_across_heads:
                return split_heads(rms_norm(projected, gain), count)
            return [rms_norm(head, gain) for head in split_heads(projected, count)]

        self.q, self.k = normed_heads("q", heads), normed_heads("k", kv_heads)
        q, k = ([rope.forward(head) if rope else head for head in each] for each in (self.q, self.k))
        sees = causal(len(x), len(x), window) if is_causal else None
        sees = around(len(x), len(x), *sides) if sides else (lambda head, i, j: real[j]) if memory else sees
        v, sinks = normed_heads("v", kv_heads), weights.get("sinks")
        self.attention = Attention(q, k, v, scale=scale, sees=sees, softcap=softcap, sinks=sinks)
        self.merged = merge_heads(self.attention.output)
        if "gate_proj.weight" in weights:
            rows = zip(self._project("gate_proj", x), self.merged, strict=True)
            self.merged = [[sigmoid(g) * a for g, a in zip(*pair, strict=True)] for pair in rows]
        self.output = self._project("out_proj", self.merged)

    def relevance(self, relevance: Matrix, rule: Rule) -> Matrix:
        return self.shares(relevance, rule)["x"]

    def shares(self, relevance: Matrix, rule: Rule) -> dict[str, Matrix]:
        """The relevance of x, and of any memory."""
        r_merged, branches = self._back("out_proj", self.merged, relevance, rule), []  # an output gate is held
        shares = self.attention.relevance(split_heads(r_merged, len(self.q)), rule)
        for name, inputs, arriving in (("q", self.q, shares.q), ("k", self.k, shares.k), ("v", None, shares.v)):
            if self.rope and inputs:
                arriving = [self.rope.relevance(head, r, rule) for head, r in zip(inputs, arriving, strict=True)]
            branches.append(self._back(f"{name}_proj", self.inputs[name], merge_heads(arriving), rule))
        return {"x": added(*branches[:-2]), "memory": added(*branches[-2:])} if self.memory else {"x": added(*branches)}

    def _project(self, name: str, x: Matrix) -> Matrix:
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _back(self, name: str, x: Matrix, relevance: Matrix, rule: Rule) -> Matrix:
        return linear_relevance(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"), relevance, rule)
