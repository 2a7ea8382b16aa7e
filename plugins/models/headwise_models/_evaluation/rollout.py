"""Attention rollout (Abnar and Zuidema 2020): the product of `(A + I) / 2` over the layers."""

from collections.abc import Sequence

import numpy as np

from headwise.ops import AttentionOp, Observer, Op, Role, Stage, Tape, Value
from headwise_models._arrays import Floats
from headwise_models._engines.base import Call
from headwise_models._heads.logits import NextTokenHead
from headwise_models._inputs import Batch, ModelInput
from headwise_models._networks.ends import PoolOp
from headwise_models._pipeline import Pipeline
from headwise_models._stages.activations import MAX_ATTENTION_WEIGHTS


def obstacle_to_rollout(pipeline: Pipeline, model_input: ModelInput, length: int) -> str | None:
    """Why it cannot run on an input of so many tokens, if it cannot."""
    layers = pipeline.catalog(model_input).having(Role.HEADS)
    if all(each.keys_source is None for each in layers):
        found = f"this model shows none on the {pipeline.engine.name} engine"
    elif any(each.keys_source is None for each in layers):
        found = "this model has recurrent layers"
    elif any(each.keys_source != each.stage.source for each in layers):
        found = "this model has cross-attention"
    elif any("tokens" not in each.stage.axes for each in layers):
        found = "this model attends within windows"
    elif (len(layers) + 2 * max(each.heads or 1 for each in layers)) * length**2 > MAX_ATTENTION_WEIGHTS:
        found = f"those of {length:,} tokens are too many to keep"
    else:
        return None
    return f"rollout needs attention weights over one sequence in every layer, and {found}"


def rollout(pipeline: Pipeline, model_input: ModelInput) -> Floats:
    """Its row for the token that the model predicts from: a language model's last, and a classifier's first or pool."""
    seen = _MeanAttention()
    pipeline.engine.forward(Call(batch=Batch.of([model_input]), observers=[seen], last=1))
    length = seen.layers[0].shape[1]
    read_at = length - 1 if isinstance(pipeline.head, NextTokenHead) else 0
    flow = np.eye(1, length, read_at)[0] if seen.pooled is None else seen.pooled
    for weights in reversed(seen.layers):
        flow = (flow + flow[-len(weights) :] @ weights) / 2
    return flow


class _MeanAttention(Observer):
    def __init__(self) -> None:
        self.layers: list[Floats] = []  # each (queries, L), where the queries are the final tokens
        self.pooled: Floats | None = None  # (L,): each token's share in a pooling, if the network has one

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        backend = tape.backend
        if isinstance(op, AttentionOp):
            self.layers.append(backend.to_numpy(backend.xp.mean(backend.widen(op.weights()), axis=1))[0])
        elif isinstance(op, PoolOp):
            self.pooled = op.shares[0]
        return output
