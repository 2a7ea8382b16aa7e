"""Backends that declare an option of attention, and get it wrong."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import wrong


@wrong("forward", "attention.softcap/oracle")
class CapsTheUnscaledScore(ReferenceBackend):
    attention_options = ("softcap",)

    def attention(self, call, keep):
        return super().attention(replace(call, softcap=call.softcap and call.softcap * call.scale), keep)


@wrong("relevance", "attention.softcap/float32")
class TrueSlopeOfTheCapInRelevance(ReferenceBackend):
    attention_options = ("softcap",)

    def attention_backward(self, grad, call, *arguments):
        return super().attention_backward(grad, replace(call, modified=False), *arguments)


@wrong("cache", "multi_head.capped_sinks/splits/float32")
class DecodeForgetsTheSinks(ReferenceBackend):
    attention_options = ("softcap", "sinks")

    def attention(self, call, keep):
        return super().attention(replace(call, sinks=None) if call.q.shape[2] == 1 else call, keep)


@wrong("gradient", "attention.sinks/differences")
class SinkGradientWithoutItsSign(ReferenceBackend):
    attention_options = ("sinks",)

    def attention_backward(self, *arguments):
        signals = super().attention_backward(*arguments)
        return signals if signals.sinks is None else signals._replace(sinks=-signals.sinks)


@wrong("masks", "two_sided_window_counts_neighbours")
class RightSideCountsTheQuery(ReferenceBackend):
    attention_options = ("two_sided",)

    def attention(self, call, keep):
        seen = call.visibility
        return super().attention(replace(call, visibility=replace(seen, ahead=seen.ahead and seen.ahead - 1)), keep)


@wrong("masks", "multi_head.two_sided/padding.mixed/float32")
class RightSideCountsPads(ReferenceBackend):
    attention_options = ("two_sided",)

    def attention(self, call, keep):
        return super().attention(replace(call, visibility=replace(call.visibility, last_key=None)), keep)


@wrong("masks", "multi_head.distances/padding.mixed/float32")
class DistancesCountPads(ReferenceBackend):
    attention_options = ("relative_bias",)

    def attention(self, call, keep):
        return super().attention(replace(call, positions=None), keep)


@wrong("gradient", "attention.dropout/differences")
class BackwardDrawsAnotherMask(ReferenceBackend):
    attention_options = ("dropout",)

    def attention_backward(self, grad, call, *arguments):
        dropout = call.dropout and replace(call.dropout, seed=call.dropout.seed + 1)
        return super().attention_backward(grad, replace(call, dropout=dropout), *arguments)


@wrong("forward", "attention.dropout/oracle")
class SeedOf32Bits(ReferenceBackend):
    attention_options = ("dropout",)

    def attention(self, call, keep):
        dropout = call.dropout and replace(call.dropout, seed=call.dropout.seed % 2**32)
        return super().attention(replace(call, dropout=dropout), keep)


@wrong("forward", "multi_head.cross/oracle")
class KeyMaskOnlyBesideFirstKeys(ReferenceBackend):
    """In self-attention the two always come together."""

    def attention(self, call, keep):
        seen = call.visibility
        seen = replace(seen, key_mask=None) if seen.first_key is None else seen
        return super().attention(replace(call, visibility=seen), keep)


@wrong("sizes", "kernel.attention_options/*queries.1+keys.1025*sinks")
class EachSplitOfTheKeysAddsTheSink(ReferenceBackend):
    attention_options = ("sinks",)

    def attention(self, call, keep):
        if call.sinks is not None and call.q.shape[2] == 1:
            call = replace(call, sinks=call.sinks + float(np.log(-(-call.k.shape[2] // 512))))
        return super().attention(call, keep)


@wrong("sizes", "kernel.attention_options/*width.256")
class WideHeadsAreNotCapped(ReferenceBackend):
    attention_options = ("softcap",)

    def attention(self, call, keep):
        return super().attention(replace(call, softcap=None) if call.q.shape[3] > 128 else call, keep)


@wrong("calls", "varied/kernel.attention_options/*dropout")
class SeedBakedIntoTheCompiledKernel(ReferenceBackend):
    attention_options = ("dropout",)

    def __init__(self):
        self.seeds = {}

    def attention(self, call, keep):
        if call.dropout:
            seed = self.seeds.setdefault((call.q.shape, call.k.shape), call.dropout.seed)
            call = replace(call, dropout=replace(call.dropout, seed=seed))
        return super().attention(call, keep)
