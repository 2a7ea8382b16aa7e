"""The methods that rank a prompt's tokens, all from one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headwise import GatedDeltaNet, LRPConfig
from headwise.ops import AttentionOp, Op, Tape, Value
from headwise.passes import Observer, Pass, Stage
from headwise_models._explaining.method import Method
from headwise_models._explaining.run import Run
from headwise_models._explaining.scores import Ask, Floats, Score, finite_on_host
from headwise_models._networks.encoder_decoder import CrossBlock
from headwise_models._networks.ends import PoolOp
from headwise_models._tasks.model import TextModel
from headwise_models._text.prompts import Question


class Ranked(NamedTuple):
    """A prompt's score, the hidden state that it was read from, and each method's value for each token."""

    score: Score
    hidden: Floats
    relevance: dict[str, Floats]


def obstacle_to_rollout(model: TextModel) -> str | None:
    kinds = {GatedDeltaNet: "recurrent layers", CrossBlock: "cross-attention"}
    modules = [module for _, module in model._network.named_modules()]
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


def rank_tokens(model: TextModel, questions: Sequence[Question], methods: Sequence[str], kind: str) -> list[Ranked]:
    """Every one of `methods` but "random", which needs no model."""
    feed, attention = model._feed([question.tokens for question in questions], 1), _MeanAttention()
    method = Method(kind, observers=[attention] if "rollout" in methods else [])
    run = Run(model._network, feed, method, true_gradient="gradient_x_input" in methods)
    asks = [Ask(row, -1, question.target_id, question.contrast_id) for row, question in enumerate(questions)]
    scores, real = model._readout.scores(run.output, asks, kind), feed.options["padding_mask"]
    found: dict[str, list[Floats]] = {}
    for name in methods:
        if name in ("attnlrp", "cplrp"):
            found[name] = run.trace(scores, LRPConfig(attention=name)).inputs
        elif name == "gradient_x_input":
            found[name] = run.trace(scores, kind=Pass.GRADIENT).inputs
        elif name == "rollout":  # a language model reads its last token, and a classifier its first, unless it pools
            read_at = [-1] * len(real) if model._reads_last_token else real.argmax(axis=1).tolist()
            read_at = read_at if attention.pooled is None else list(attention.pooled)
            flows = [rollout([a[row] for a in attention.layers], at) for row, at in enumerate(read_at)]
            found[name] = [np.array(flows)]
    states = finite_on_host(model._network.backend, "hidden states", run.output[:, -1, :])

    def of_row(inputs: list[Floats], row: int) -> Floats:
        return np.concatenate([x[row, places] for x, places in zip(inputs, model._columns(feed, row), strict=True)])

    return [
        Ranked(score, states[row], {name: of_row(inputs, row) for name, inputs in found.items()})
        for row, score in enumerate(scores)
    ]
