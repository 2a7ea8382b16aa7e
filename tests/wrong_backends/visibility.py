"""Faults in what a query sees: masks and caches."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from headwise.backend._formulas.attention import DenseAttention
from wrong_backends import wrong


def seeing(call, **changes):
    return replace(call, visibility=replace(call.visibility, **changes))


@wrong("cache", "multi_head.causal/splits")
class NoMaskOnLaterCachedCalls(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(call if call.q.shape[2] == call.k.shape[2] else seeing(call, causal=False), keep)


@wrong("cache", "multi_head.causal/padded")
class DecodeIgnoresPads(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(seeing(call, key_mask=None) if call.q.shape[2] == 1 else call, keep)


@wrong("cache", "multi_head.causal/padded")
class EverySampleTurnsLikeTheFirst(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        return super().rope(x, *((cos[:1], sin[:1]) if cos.ndim > 2 else (cos, sin)), interleaved)


@wrong("cache", "arrays/write_rows")
class CopySharesMemory(ReferenceBackend):
    def copy(self, array):
        return array


@wrong("cache", "multi_head.causal/splits")
class WriteLandsOnACopy(ReferenceBackend):
    """As with an immutable library's update, when its result is dropped."""

    def write_rows(self, buffer, start, rows):
        super().write_rows(buffer.copy() if start else buffer, start, rows)
        return buffer


@wrong("masks", "last_query_on_last_key")
class CausalFromTheFirstKey(ReferenceBackend):
    def attention(self, call, keep):
        if call.visibility.causal:
            call = seeing(call, causal=False, mask=np.tri(call.q.shape[2], call.k.shape[2], dtype=bool)[None, None])
        return super().attention(call, keep)


@wrong("masks", "window_counts_the_query")
class WindowOneTooWide(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(seeing(call, window=call.visibility.window and call.visibility.window + 1), keep)


@wrong("masks", "bias_is_added")
class BiasReadAsMask(ReferenceBackend):
    def attention(self, call, keep):
        if call.bias is not None and not keep:
            call = replace(seeing(call, mask=call.bias == 0), bias=None)
        return super().attention(call, keep)


@wrong("masks", "no_visible_key")
class BlindRowGivesNan(ReferenceBackend):
    def attention(self, call, keep):
        dense = DenseAttention(self, call)
        return dense.output() / dense.weights.sum(axis=-1, keepdims=True), None


@wrong("masks", "no_trace_of_later_keys")
class FiniteMaskConstant(ReferenceBackend):
    def attention(self, call, keep):
        dense = DenseAttention(self, call)
        scores = np.where(dense.scores == -np.inf, dense.raw * call.scale - 1e9, dense.scores)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights @ dense.v / weights.sum(axis=-1, keepdims=True), None


@wrong("masks", "attention.mask_2x1x5x7")
class MaskOfTheFirstSample(ReferenceBackend):
    def attention(self, call, keep):
        mask = call.visibility.mask
        return super().attention(call if mask is None else seeing(call, mask=mask[:1]), keep)


@wrong("masks", "attention.mask_5x7.causal")
class MaskReplacesCausal(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(call if call.visibility.mask is None else seeing(call, causal=False), keep)


@wrong("masks", "multi_head.window/padding.mixed")
class WindowStartIgnoredAmongPads(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(seeing(call, first_key=None), keep)


@wrong("masks", "multi_head.plain/padding.alone")
class BackwardIgnoresPads(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        return super().attention_backward(grad, seeing(call, key_mask=None), out, saved, want_bias)
