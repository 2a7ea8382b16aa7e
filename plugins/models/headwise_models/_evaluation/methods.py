"""The methods that rank a prompt's tokens, all from one forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from headwise import GatedDeltaNet, LRPConfig
from headwise.ops import AttentionOp, Observer, Op, Pass, Stage, Tape, Value
from headwise_models._arrays import Floats
from headwise_models._engines.native import NativeEngine
from headwise_models._explaining.recorded import RecordedPass
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._heads.logits import NextTokenHead
from headwise_models._networks.encoder_decoder import CrossBlock
from headwise_models._networks.ends import PoolOp
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline


class Ranked(NamedTuple):
    """A prompt's score, and each method's value for each token."""

    score: Score
    relevance: dict[str, Floats]


def obstacle_to_rollout(pipeline: Pipeline) -> str | None:
    if not isinstance(pipeline.engine, NativeEngine):
        return "an engine that does not show them"
    kinds = {GatedDeltaNet: "recurrent layers", CrossBlock: "cross-attention"}
    modules = [module for _, module in pipeline.engine.network.named_modules()]
    return next((name for kind, name in kinds.items() if any(isinstance(each, kind) for each in modules)), None)


class _MeanAttention(Observer):
    def __init__(self) -> None:
        self.layers: list[Floats] = []  # each (N, queries, L), where the queries are the final tokens
        self.pooled: Floats | None = None  # (N, L): each token's share in a pooling, if the network has one

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if isinstance(op, AttentionOp):
            self.layers.append(tape.backend.to_numpy(tape.backend.xp.mean(tape.backend.widen(op.weights()), axis=1)))
        elif isinstance(op, PoolOp):
            self.pooled = op.shares
        return output


def rollout(layers: Sequence[Floats], read_at: int | Floats) -> Floats:
    """One row of the product of `(A + I) / 2` over the layers (Abnar and Zuidema 2020). A is (queries, L).

    `read_at` is that row, or each row's share in a blend of them.
    """
    flow = np.eye(1, layers[0].shape[1], read_at % layers[0].shape[1])[0] if isinstance(read_at, int) else read_at
    for weights in reversed(layers):
        flow = (flow + flow[-len(weights) :] @ weights) / 2
    return flow


def rank_tokens(
    pipeline: Pipeline, requests: Sequence[ScoreRequest], methods: Sequence[str], kind: str | None
) -> list[Ranked]:
    """Every one of `methods` but "random", which needs no model."""
    attention, inputs, found = _MeanAttention(), [request.inputs[0] for request in requests], dict[str, list[Floats]]()
    observers, true_gradient = [attention] * ("rollout" in methods), "gradient_x_input" in methods
    with RecordedPass(
        pipeline, requests, ExplainOptions(score=kind), observers=observers, true_gradient=true_gradient
    ) as recorded:
        scores = recorded.scores(requests)
        for name in methods:
            if name in ("attnlrp", "cplrp", "gradient_x_input"):
                is_gradient = name == "gradient_x_input"
                by_input = (
                    recorded.attribute(scores, kind=Pass.GRADIENT)
                    if is_gradient
                    else recorded.attribute(scores, LRPConfig(attention=name))
                )
                found[name] = [by_input[each].tokens for each in inputs]
    if "rollout" in methods:  # a language model reads its last token, and a classifier its first, unless it pools
        places: list[Any] = [-1 if isinstance(pipeline.head, NextTokenHead) else -len(each) for each in inputs]
        places = places if attention.pooled is None else list(attention.pooled)
        found["rollout"] = [
            rollout([a[row] for a in attention.layers], at)[-len(inputs[row]) :] for row, at in enumerate(places)
        ]
    return [Ranked(score, {name: rows[row] for name, rows in found.items()}) for row, score in enumerate(scores)]
