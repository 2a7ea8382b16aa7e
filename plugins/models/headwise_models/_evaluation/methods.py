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
from headwise_models._tasks.model import TextModel
from headwise_models._text.prompts import Question


class Ranked(NamedTuple):
    """A prompt's score, the hidden state that it was read from, and each method's value for each token."""

    score: Score
    hidden: Floats
    relevance: dict[str, Floats]


def has_only_softmax_layers(model: TextModel) -> bool:
    return not any(isinstance(module, GatedDeltaNet) for _, module in model._network.named_modules())


class _MeanAttention(Observer):
    def __init__(self) -> None:
        self.layers: list[Floats] = []  # each (N, queries, L), where the queries are the final tokens

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if isinstance(op, AttentionOp):
            self.layers.append(tape.backend.to_numpy(tape.backend.xp.mean(tape.backend.widen(op.weights()), axis=1)))
        return output


def rollout(layers: Sequence[Floats], read_at: int) -> Floats:
    """One row of the product of `(A + I) / 2` over the layers (Abnar and Zuidema 2020). A is (queries, L)."""
    flow = np.zeros(layers[0].shape[1])
    flow[read_at] = 1.0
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
    found: dict[str, Floats] = {}
    for name in methods:
        if name in ("attnlrp", "cplrp"):
            found[name] = run.trace(scores, LRPConfig(attention=name)).inputs[0]
        elif name == "gradient_x_input":
            found[name] = run.trace(scores, kind=Pass.GRADIENT).inputs[0]
        elif name == "rollout":  # a language model reads its last token, and a classifier its first
            read_at = [-1] * len(real) if model._reads_last_token else real.argmax(axis=1).tolist()
            found[name] = np.array([rollout([a[row] for a in attention.layers], at) for row, at in enumerate(read_at)])
    states = finite_on_host(model._network.backend, "hidden states", run.output[:, -1, :])
    return [
        Ranked(score, states[row], {name: values[row, real[row]] for name, values in found.items()})
        for row, score in enumerate(scores)
    ]
