"""Faults that take more than one call to show."""

import weakref
from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import wrong


class Remembering(ReferenceBackend):
    def __init__(self):
        self.kept = {}

    def by_identity(self, array):
        """A copy of `array` as it was when first seen."""
        known, copy = self.kept.get(id(array), (lambda: None, None))
        if known() is not array:
            self.kept[id(array)] = weakref.ref(array), (copy := array.copy())
        return copy


@wrong("calls", "in_place/kernel.linear")
class PackedWeightCachedByIdentity(Remembering):
    def linear(self, x, weight, bias):
        return super().linear(x, self.by_identity(weight) if weight.size >= 1 << 16 else weight, bias)


@wrong("calls", "in_place/kernel.attention/")
class KeysPackedOnceForDecoding(Remembering):
    def attention(self, call, keep):
        return super().attention(replace(call, k=self.by_identity(call.k)) if call.is_decoding_step else call, keep)


@wrong("calls", "in_place/kernel.norm")
class WeightCachedUntilItsEndsChange(Remembering):
    def norm(self, x, weight, bias, eps, center):
        key = (weight.size, weight.dtype, *weight[:2], *weight[-2:])
        return super().norm(x, self.kept.setdefault(key, weight.copy()), bias, eps, center)


@wrong("calls", "varied/kernel.attention/")
class ScaleBakedIntoTheCompiledKernel(Remembering):
    def attention(self, call, keep):
        scale = self.kept.setdefault((call.q.shape, call.k.shape, call.q.dtype), call.scale)
        return super().attention(replace(call, scale=scale), keep)


@wrong("calls", "varied/kernel.norm")
class EpsBakedIntoTheCompiledKernel(Remembering):
    def norm(self, x, weight, bias, eps, center):
        return super().norm(x, weight, bias, self.kept.setdefault((x.shape, x.dtype), eps), center)


@wrong("calls", "varied/kernel.delta_rule")
class OrderBakedIntoTheCompiledKernel(Remembering):
    def delta_rule(self, call, keep):
        first = self.kept.setdefault((call.q.shape, call.v.shape), call.decay_first)
        return super().delta_rule(replace(call, decay_first=first), keep)


@wrong("calls", "threads/kernel.linear")
class OneScratchArrayForAllThreads(Remembering):
    def linear(self, x, weight, bias):
        scratch = self.kept.setdefault((x.shape, x.dtype), np.empty(x.shape, x.dtype))
        scratch[...] = x
        return super().linear(scratch, weight, bias)


@wrong("calls", "threads/kernel.rope")
class AnglesPassedThroughTheBackend(ReferenceBackend):
    def rope_backward(self, grad, cos, sin, interleaved):
        self.turn = cos, -sin
        return self.rope(grad, *self.turn, interleaved)


class WithRing(Remembering):
    def in_ring(self, array, size):
        """`array`, in the next of `size` buffers of its shape."""
        ring = self.kept.setdefault((array.shape, array.dtype), [])
        ring.append(ring.pop(0) if len(ring) == size else np.empty_like(array))
        ring[-1][...] = array
        return ring[-1]


@wrong("calls", "deep/kernel.norm")
class StatisticsComeFromARingOf16(WithRing):
    def norm(self, *arguments):
        y, inverse_std = super().norm(*arguments)
        return y, self.in_ring(inverse_std, 16)


@wrong("calls", "deep/kernel.attention/")
class SavedQueriesLieInARingOf64(WithRing):
    def attention(self, call, keep):
        return super().attention(call, keep)[0], self.in_ring(call.q, 64) if keep else None

    def attention_backward(self, grad, call, out, saved, want_bias):
        return super().attention_backward(grad, replace(call, q=saved), out, None, want_bias)


@wrong("calls", "deep/kernel.linear")
class WeightGradientsComeFromARingOf32(WithRing):
    def linear_weight_backward(self, grad, x):
        return self.in_ring(super().linear_weight_backward(grad, x), 32)


@wrong("calls", "deep/kernel.rope")
class GraphCapturedAfter100CallsKeepsItsAngles(Remembering):
    def rope(self, x, cos, sin, interleaved):
        calls = self.kept.setdefault((x.shape, cos.shape, x.dtype), [])
        calls.append((cos, sin))
        return super().rope(x, *calls[min(len(calls) - 1, 100)], interleaved)


@wrong("calls", "leftovers/kernel.attention/")
class StaleValuesInTheLastTileGetWeightZero(Remembering):
    def attention(self, call, keep):
        out, keys = super().attention(call, keep)[0], call.v.shape[2]
        scratch = self.kept.setdefault((call.v.shape[3], out.dtype), np.zeros(1 << 18, out.dtype))
        scratch[:keys] = call.v[0, 0, :, 0]
        return out + 0 * scratch[keys : keys + -keys % 64].sum(), None


@wrong("calls", "leftovers/kernel.linear")
class AccumulatorIsClearedByMultiplyingByZero(Remembering):
    def linear_weight_backward(self, grad, x):
        found = super().linear_weight_backward(grad, x)
        self.kept[found.shape, found.dtype] = found + 0 * self.kept.get((found.shape, found.dtype), 0)
        return self.kept[found.shape, found.dtype].copy()
