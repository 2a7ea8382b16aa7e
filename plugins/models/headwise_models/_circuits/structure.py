"""Takes a network apart into steps, and proves on a trial input that they add up to its blocks."""

from dataclasses import replace

import numpy as np

from headwise import ConfigError, LayerNorm, RMSNorm
from headwise.backend import Array, Backend
from headwise.ops import Tape, Value
from headwise.passes import Keep
from headwise_models._circuits.steps import Attention, Past, Probe, Step
from headwise_models._networks.blocks import Block
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.network import Network

_ROUNDINGS = 8  # a block may add its branches in another order


def unfit(reason: str) -> ConfigError:
    return ConfigError(
        f"circuits need a causal language model with softmax attention in every layer, and {reason}. What works on it: "
        "explain gives each head's relevance, and run reads, ablates and patches any of its stages()"
    )


def steps_of(network: Network) -> list[Step]:
    """Each block's attention and its MLP, in turn."""
    if not isinstance(network, Decoder) or type(network).wire is not Decoder.wire:
        raise unfit(f"this model's network is a {type(network).__name__}, not a plain decoder")
    trial = np.random.default_rng(0).normal(size=(1, 2, network.embedding.stored.shape[1]))
    x = Value(network.backend.from_numpy(trial, network.dtype))
    return [step for layer, block in enumerate(network.layers) for step in _halves(network.backend, layer, block, x)]


def _halves(backend: Backend, layer: int, block: object, x: Value) -> tuple[Attention, Step]:
    if not isinstance(block, Block):
        raise unfit(f"layer {layer} is a {type(block).__name__}, which is not built on the kit's Block")
    tape, past, probe = Tape(backend, Keep.NOTHING), Past(None), Probe()
    attended = Attention(layer, block).run(tape, x, past, probe)
    if len(probe.ops) != 1:
        raise unfit(f"layer {layer} mixes its tokens with a {type(block.attention).__name__}")
    after = dict(block.named_modules()).get(probe.later[-1]) if probe.later else None
    norm = after if isinstance(after, RMSNorm | LayerNorm) else None
    attention = Attention(layer, block, probe.ops[0].call.q.shape[1], weight=probe.weight, after=norm)
    if probe.weight is None or _apart(backend, attention.finished(backend, attended.total.data), attended.output.data):
        raise unfit(f"the heads of layer {layer} do not reach the stream through one projection and at most a norm")
    whole, middle = tape.run("", block, x).data, x.data + attended.output.data
    guesses = []
    for beside, read in ((False, Value(middle)), (True, x)):
        ran = (mlp := Step(layer, block, beside=beside)).run(tape, read, past)
        size = 0 if ran.inner is None else ran.inner.shape[-1]
        guesses.append((_apart(backend, middle + ran.output.data, whole, 0), replace(mlp, size=size), ran))
        if not guesses[-1][0]:
            break
    _, mlp, ran = min(guesses, key=lambda guess: guess[0])
    if _apart(backend, middle + ran.output.data, whole):
        raise unfit(f"layer {layer} does more than add the outputs of its attention and its MLP to the stream")
    return attention, mlp


def _apart(backend: Backend, found: Array, expected: Array, roundings: int = _ROUNDINGS) -> float:
    """By how much the largest difference exceeds so many roundings."""
    ours, theirs = backend.to_numpy(found), backend.to_numpy(expected)
    slack = roundings * float(backend.xp.finfo(expected.dtype).eps) * np.abs(theirs).max()
    return max(0.0, float(np.abs(ours - theirs).max() - slack))
