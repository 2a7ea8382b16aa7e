"""MLA and EG-MLA for one sample, in the expanded form."""

from typing import Any

from headwise_conformance._oracle.attention import Attention, causal, merge_heads, split_heads
from headwise_conformance._oracle.pointwise import Rope, rms_norm
from headwise_conformance._oracle.rules import Matrix, Rule, added, linear, linear_relevance

_QUERY = ("q_down_proj", "q_norm", "q_proj")
_LATENT = ("kv_down_proj", "kv_norm")


def _columns(x: Matrix, start: int, stop: int | None = None) -> Matrix:
    return [row[start:stop] for row in x]


class Latent:
    """`weights` holds the parameters by name. Groups and options are on where it has theirs."""

    def __init__(self, x: Matrix, weights: dict[str, Any], heads: int, *, is_causal: bool) -> None:
        self.weights, self.heads, self.rope = dict(weights), heads, Rope()
        self.inputs: dict[str, Matrix] = {}
        for name in ("k_up_proj", "v_up_proj"):  # the groups' pieces, one under another
            self.weights[f"{name}.weight"] = [row for key in weights if key.startswith(name) for row in weights[key]]

        self.q = q = split_heads(self._forward(x, *_QUERY), heads)
        latent = self._forward(x, *_LATENT)
        k, v = (split_heads(self._forward(latent, name), heads) for name in ("k_up_proj", "v_up_proj"))
        self.plain = plain = len(k[0][0])
        self.rotary_key = self._forward(x, "k_rope_proj") if "k_rope_proj.weight" in weights else None
        if self.rotary_key:
            q = [merge_heads([_columns(head, 0, plain), self.rope.forward(_columns(head, plain))]) for head in q]
            k = [merge_heads([head, self.rope.forward(self.rotary_key)]) for head in k]
        self.attention = Attention(q, k, v, sees=causal(len(x), len(x)) if is_causal else None)
        self.output = self._forward(merge_heads(self.attention.output), "out_proj")

    def relevance(self, relevance: Matrix, rule: Rule) -> Matrix:
        r_context = split_heads(self._back(relevance, rule, "out_proj"), self.heads)
        (r_q, r_k, r_v, _), plain, branches = self.attention.relevance(r_context, rule), self.plain, []
        if self.rotary_key:
            r_shared = self.rope.relevance(self.rotary_key, added(*(_columns(r, plain) for r in r_k)), rule)
            branches.append(self._back(r_shared, rule, "k_rope_proj"))
            r_k = [_columns(r, 0, plain) for r in r_k]
            r_q = [
                merge_heads([_columns(r, 0, plain), self.rope.relevance(_columns(q, plain), _columns(r, plain), rule)])
                for q, r in zip(self.q, r_q, strict=True)
            ]
        r_latent = added(
            self._back(merge_heads(r_k), rule, "k_up_proj"), self._back(merge_heads(r_v), rule, "v_up_proj")
        )
        return added(self._back(merge_heads(r_q), rule, *_QUERY), self._back(r_latent, rule, *_LATENT), *branches)

    def _forward(self, x: Matrix, *names: str) -> Matrix:
        for name in names:
            if weight := self.weights.get(f"{name}.weight"):
                self.inputs[name] = x
                x = rms_norm(x, weight) if "norm" in name else linear(x, weight, self.weights.get(f"{name}.bias"))
        return x

    def _back(self, relevance: Matrix, rule: Rule, *names: str) -> Matrix:
        for name in reversed(names):
            if name in self.inputs and "norm" not in name:
                weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
                relevance = linear_relevance(self.inputs[name], weight, bias, relevance, rule)
        return relevance
