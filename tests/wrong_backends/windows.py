"""Faults that show when windows run as a batch."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import wrong


@wrong("forward", "windowed.odd")
class MaskOfTheFirstWindowForAll(ReferenceBackend):
    def attention(self, call, keep):
        mask = call.visibility.mask
        return super().attention(replace(call, visibility=replace(call.visibility, mask=mask[:1])), keep)


@wrong("masks", "windowed/odd_sizes")
class MaskDisplacesKeyMask(ReferenceBackend):
    def attention(self, call, keep):
        seen = call.visibility if call.visibility.mask is None else replace(call.visibility, key_mask=None)
        return super().attention(replace(call, visibility=seen), keep)


@wrong("forward", "shifted_window.grid")
class PositionBiasTransposed(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, bias=None if call.bias is None else call.bias.mT), keep)


@wrong("gradient", "shifted_window.grid/differences")
class BiasGradientAveragedOverWindows(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        signals = super().attention_backward(grad, call, out, saved, want_bias)
        return signals._replace(bias=signals.bias / len(grad)) if want_bias else signals


@wrong("relevance", "shifted_window.grid")
class RelevanceWithoutTheSeamMask(ReferenceBackend):
    def attention_relevance(self, relevance, call, out, saved, epsilon, want_bias):
        call = replace(call, visibility=replace(call.visibility, mask=None))
        return super().attention_relevance(relevance, call, out, saved, epsilon, want_bias)


@wrong("forward", "windowed.many")
class BatchIndexOfEightBits(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, v=call.v[np.arange(len(call.v)).astype(np.uint8)]), keep)
