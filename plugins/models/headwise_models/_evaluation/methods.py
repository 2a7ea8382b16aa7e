"""The methods that rank a prompt's tokens, all from one forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import GatedDeltaNet, LRPConfig
from headwise._ops.attention import AttentionOp
from headwise._tape import Keep, Observer, Op, Pass, Tape, Value
from headwise.backend import Array
from headwise_models._attribution import Floats, finite_on_host
from headwise_models._decoder import Decoder
from headwise_models._prompts import Question, left_padded, type_option
from headwise_models._scores import Score
from headwise_models._tokenizer import Tokens

METHODS = {
    "attnlrp": "AttnLRP",
    "cplrp": "CP-LRP",
    "gradient_x_input": "gradient x input",
    "rollout": "attention rollout",
    "random": "random",
}


class Ranked(NamedTuple):
    """A prompt's score, the hidden state that it was read from, and each method's value for each token."""

    score: Score
    hidden: Floats
    relevance: dict[str, Floats]


def has_only_softmax_layers(model: Any) -> bool:
    return not any(isinstance(module, GatedDeltaNet) for _, module in model._network.named_modules())


def final_state(model: Any, tape: Tape, x: Value, real: NDArray[np.bool_], rows: Sequence[Tokens]) -> Value:
    """What the model's head reads, for the left-padded `rows`: (N, 1, width) or (N, width)."""
    options = {"last": 1} if isinstance(model._network, Decoder) else type_option(rows)
    return tape.run("", model._network, x, padding_mask=real, **options)


class _MeanAttention(Observer):
    def __init__(self) -> None:
        self.layers: list[Floats] = []  # each (N, queries, L), where the queries are the final tokens

    def forward(self, tape: Tape, stage: str, op: Op, outputs: tuple[Array, ...]) -> tuple[Array, ...]:
        if isinstance(op, AttentionOp):
            self.layers.append(tape.backend.to_numpy(tape.backend.xp.mean(tape.backend.widen(op.weights()), axis=1)))
        return outputs


def rollout(layers: Sequence[Floats], read_at: int) -> Floats:
    """One row of the product of `(A + I) / 2` over the layers (Abnar and Zuidema 2020). A is (queries, L)."""
    flow = np.zeros(layers[0].shape[1])
    flow[read_at] = 1.0
    for weights in reversed(layers):
        flow = (flow + flow[-len(weights) :] @ weights) / 2
    return flow


def rank_tokens(model: Any, questions: Sequence[Question], methods: Sequence[str], kind: str) -> list[Ranked]:
    """Every one of `methods` but "random", which needs no model."""
    network, backend = model._network, model._network.backend
    ids, real = left_padded([question.tokens.ids for question in questions])
    attention = _MeanAttention()
    keep = Keep.EVERYTHING if "gradient_x_input" in methods else Keep.MODIFIED_GRADIENT
    tape = Tape(backend, keep, attention if "rollout" in methods else None)
    x = tape.input(network.embed(ids))
    output = final_state(model, tape, x, real, [question.tokens for question in questions])
    hidden = backend.xp.reshape(output.data, (len(questions), -1))
    choose = getattr(model, "_score", model._readout.score)  # a classifier with one logit has its own
    scores = [
        choose(logits, question.target_id, question.contrast_id, kind)
        for logits, question in zip(model._readout.host_logits(hidden), questions, strict=True)
    ]
    direction = np.reshape([score.direction for score in scores], output.shape)

    def input_times(walk: Pass, dtype: str, config: LRPConfig) -> Floats:
        (signal,) = tape.reverse(walk, [(output, backend.from_numpy(direction, dtype))], [x], config).signals
        product = backend.widen(signal) * backend.widen(x.data)
        return finite_on_host(backend, "relevances", backend.xp.sum(product, axis=-1))

    found: dict[str, Floats] = {}
    for method in methods:
        if method in ("attnlrp", "cplrp"):
            wide = backend.dtype_name(backend.widen(hidden))
            found[method] = input_times(Pass.MODIFIED_GRADIENT, wide, LRPConfig(attention=method))
        elif method == "gradient_x_input":
            found[method] = input_times(Pass.GRADIENT, network.dtype, LRPConfig())
        elif method == "rollout":  # a language model reads its last token, and a classifier its first
            read_at = [-1] * len(ids) if isinstance(network, Decoder) else real.argmax(axis=1).tolist()
            found[method] = np.array(
                [rollout([a[row] for a in attention.layers], at) for row, at in enumerate(read_at)]
            )
    states = finite_on_host(backend, "hidden states", hidden)
    return [
        Ranked(score, states[row], {method: values[row, real[row]] for method, values in found.items()})
        for row, score in enumerate(scores)
    ]
