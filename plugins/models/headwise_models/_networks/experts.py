"""A layer of routed and shared experts (DeepSeekMoE, Dai et al. 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import Linear, ModuleList
from headwise.ops import ActivationOp, AddOp, LinearOp, SoftmaxOp, Tape, Value, reshape
from headwise_models._networks.blocks import BLANK, MLP, Part
from headwise_models._networks.expert_ops import Assignment, DispatchOp, MixOp, RoutingWeightsOp, WidenOp

_TOKENS = ("batch", "tokens", "width")
_ALL = ("all tokens", "width")  # those of each row in turn


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a token chooses its experts, and weighs them.

    Attributes:
        scoring: "softmax" or "sigmoid", which turns the router's logits into scores.
        top_k: how many experts a token takes.
        groups, top_groups: the experts lie in `groups` equal runs, of which a token may use its best `top_groups`.
        group_rank: a group is as good as the sum of this many of its best scores.
        normalize, scale: the weights are `scale` times the chosen scores, over their sum if `normalize`.
        biased: whether the layer has a `choice_bias`.
    """

    scoring: str
    top_k: int
    groups: int = 1
    top_groups: int = 1
    group_rank: int = 1
    normalize: bool = False
    scale: float = 1.0
    biased: bool = False

    def choose(self, scores: NDArray[Any]) -> NDArray[np.int64]:
        """(tokens, experts) -> (tokens, top_k). Among equals, the first wins."""
        scores = np.where(np.isnan(scores), np.inf, scores)  # a NaN is chosen, so that it shows in the output
        if self.top_groups < self.groups:
            grouped = scores.reshape(len(scores), self.groups, -1)
            merit = np.sort(grouped, axis=2)[..., -self.group_rank :].sum(axis=2)
            places = np.argsort(np.argsort(-merit, axis=1, kind="stable"), axis=1)
            scores = np.where(places[..., None] < self.top_groups, grouped, -np.inf).reshape(scores.shape)
        return np.argsort(-scores, axis=1, kind="stable")[:, : self.top_k]


class Experts(Part):
    """`sum_k weight_k * expert_k(x) + shared_experts(x)`. An expert runs only on the tokens that chose it.

    Attributes:
        choice_bias: added to the scores for the choice alone. It is no parameter, since 16 bits would change choices.
    """

    MOST = 65536  # that a config may ask for in all its layers together; DeepSeek-V3 has 14,848
    host_arrays = ("choice_bias",)

    def __init__(self, width: int, experts: Sequence[MLP], shared: MLP | None, routing: Routing) -> None:
        super().__init__()
        self.routing = routing
        self.choice_bias = np.zeros(len(experts), np.float32) if routing.biased else None
        self.gate = Linear(width, len(experts), False, **BLANK)
        self.experts = ModuleList(experts, device=self.backend)
        self.shared_experts = shared

    def wire(self, tape: Tape, x: Value) -> Value:
        backend, routing, tokens = tape.backend, self.routing, reshape(tape, x, -1, x.shape[-1], axes=_ALL)
        wide = (tape.apply(None, WidenOp(), value) for value in (tokens, tape.parameter(self.gate.weight)))
        logits = tape.apply("gate", LinearOp(), *wide, None)
        scores = tape.apply("scores", SoftmaxOp() if routing.scoring == "softmax" else ActivationOp("sigmoid"), logits)
        bias = 0.0 if self.choice_bias is None else self.choice_bias
        # The choice is made on the host, because it decides the sizes of arrays.
        assignment = Assignment(backend, routing.choose(backend.to_numpy(scores.data) + bias))
        weights = tape.apply("weights", RoutingWeightsOp(assignment, routing.normalize, routing.scale), scores)
        inputs = zip(assignment.experts, tape.apply_many(None, DispatchOp(assignment), tokens, axes=()), strict=True)
        outputs = [tape.run(f"experts.{index}", self.experts[index], rows) for index, rows in inputs]
        mixed = tape.apply("routed", MixOp(assignment, routing.scoring == "sigmoid"), weights, *outputs)
        routed = reshape(tape, mixed, *x.shape, axes=_TOKENS)
        if self.shared_experts is None:
            return routed
        return tape.apply("sum", AddOp(), routed, tape.run("shared_experts", self.shared_experts, x))
