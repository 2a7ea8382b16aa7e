"""Faults that leave ordinary results right: dtypes, errors, strides, writes, state and extreme values."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from headwise.backend import ReferenceBackend
from headwise.backend._formulas.attention import DenseAttention
from wrong_backends import WithFloat16, wrong


@wrong("shapes", "kernel.rope")
class RopePromotesToFloat64(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        return super().rope(x.astype(np.float64), cos, sin, interleaved)


@wrong("shapes", "kernel.linear.small/float16")
class RelevanceNarrowedToTheWeights(WithFloat16):
    def linear_backward(self, grad, weight):
        return super().linear_backward(grad.astype(weight.dtype), weight)


@wrong("shapes", "kernel.attention.biased")
class BiasGradientLeftPerSample(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        if want_bias:
            call = replace(call, bias=np.broadcast_to(call.bias, (len(grad), *call.bias.shape[1:])))
        return super().attention_backward(grad, call, out, saved, want_bias)


@wrong("shapes", "arrays/masks_and_indices")
class IndicesNarrowedToInt32(ReferenceBackend):
    def from_numpy(self, array, dtype=None):
        return super().from_numpy(array, "int32" if (dtype or array.dtype.name) == "int64" else dtype)


@wrong("errors", "device")
class OwnsWhateverHasAShape(ReferenceBackend):
    def owns(self, array):
        return hasattr(array, "shape")


@wrong("errors", "dtype")
class EveryFloatCalledFloat32(ReferenceBackend):
    def dtype_name(self, array):
        return "float32" if array.dtype.kind == "f" else array.dtype.name


@wrong("strides", "kernel.linear")
class LinearAssumesRowMajorWeights(ReferenceBackend):
    def linear(self, x, weight, bias):
        return super().linear(x, weight.ravel(order="K").reshape(weight.shape), bias)


@wrong("strides", "kernel.attention.full")
class GradientReadWithUnitStride(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        misread = as_strided(grad, strides=(*grad.strides[:-1], grad.itemsize))
        return super().attention_backward(misread, call, out, saved, want_bias)


def _loaded_by_vectors(x):
    """As a load of 16 bytes reads it: from the aligned address below."""
    if not x.flags.c_contiguous or x.shape[-1] % 16 or x.ctypes.data % 16 != x.itemsize:
        return x
    return np.roll(x, 1)


@wrong("strides", "kernel.attention.causal*unaligned/shifted")
class ContiguousTakenForAligned(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, v=_loaded_by_vectors(call.v)), keep)


@wrong("strides", "kernel.attention.full*inset")
class UnusedSlotsMultipliedByZero(ReferenceBackend):
    def attention(self, call, keep):
        out, saved = super().attention(call, keep)
        return (out if call.v.base is None else out + 0 * call.v.base.sum()), saved


@wrong("unmodified", "kernel.attention.full")
class QueriesScaledInPlace(ReferenceBackend):
    def attention(self, call, keep):
        np.multiply(call.q, call.scale, out=call.q)
        return super().attention(replace(call, scale=1.0), keep)


@wrong("unmodified", "kernel.rms_norm")
class GradientOverwritten(ReferenceBackend):
    def norm_modified_backward(self, grad, weight, inverse_std, center):
        grad *= weight
        return super().norm_modified_backward(grad, np.ones_like(weight), inverse_std, center)


@wrong("unmodified", "kernel.linear")
class OutputBufferReused(ReferenceBackend):
    def __init__(self):
        self.buffers = {}

    def linear(self, x, weight, bias):
        y = super().linear(x, weight, bias)
        buffer = self.buffers.setdefault((y.shape, y.dtype), y)
        buffer[...] = y
        return buffer


@wrong("determinism", "kernel.linear")
class SumsInAnyOrder(ReferenceBackend):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def linear(self, x, weight, bias):
        order = self.rng.permutation(x.shape[-1])
        return super().linear(x[..., order], weight[:, order], bias)


@wrong("determinism", "kernel.attention.full")
class SavedOnTheBackend(ReferenceBackend):
    def attention(self, call, keep):
        self.latest = DenseAttention(self, call)
        return self.latest.output(), None

    def attention_backward(self, grad, call, out, saved, want_bias):
        return self.latest.backward(grad, want_bias)


@wrong("determinism", "kernel.attention.full")
class BackwardSpendsWhatWasSaved(ReferenceBackend):
    def attention(self, call, keep):
        dense = DenseAttention(self, call)
        return dense.output(), dense

    def attention_backward(self, grad, call, out, saved, want_bias):
        signals = saved.backward(grad, want_bias)
        saved.weights *= grad @ saved.v.mT  # used as scratch space
        return signals


@wrong("extremes", "scores_far_above")
class SoftmaxWithoutItsMaximum(ReferenceBackend):
    def attention(self, call, keep):
        dense = DenseAttention(self, call)
        powers = np.exp(dense.scores)
        return powers @ dense.v / np.maximum(powers.sum(axis=-1, keepdims=True), 1e-30), None


@wrong("extremes", "scores_far_below")
class RunningMaximumStartsAtZero(ReferenceBackend):
    def attention(self, call, keep):
        dense = DenseAttention(self, call)
        powers = np.exp(dense.scores - dense.scores.max(axis=-1, keepdims=True, initial=0))
        return powers @ dense.v / np.maximum(powers.sum(axis=-1, keepdims=True), 1e-30), None


@wrong("extremes", "huge_bias")
class WeightsRebuiltFromLogSumExp(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        dense = DenseAttention(self, call)
        dense.weights = np.nan_to_num(np.exp(dense.scores - np.logaddexp.reduce(dense.scores, axis=-1, keepdims=True)))
        return dense.backward(grad, want_bias)


@wrong("extremes", "attention/nan_shows.5")
class NanHidden(ReferenceBackend):
    def attention(self, call, keep):
        return np.nan_to_num(super().attention(call, keep)[0]), None


@wrong("extremes", "activation.silu")
class SigmoidOverflows(ReferenceBackend):
    def activation(self, x, kind):
        return x * np.exp(x) / (1 + np.exp(x)) if kind == "silu" else super().activation(x, kind)


@wrong("extremes", "layer_norm/range/float32")
class VarianceInOnePass(ReferenceBackend):
    def norm(self, x, weight, bias, eps, center):
        mean = x.mean(axis=-1, keepdims=True) * center
        inverse_std = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) - mean * mean + eps)
        return (x - mean) * inverse_std * weight + (0 if bias is None else bias), inverse_std


@wrong("extremes", "rms_norm/range/float16")
class SquaresInFloat16(WithFloat16):
    def norm(self, x, weight, bias, eps, center):
        centered = self._centered(x, center)
        inverse_std = 1 / np.sqrt(self.widen(centered * centered).mean(axis=-1, keepdims=True) + eps)
        return (centered * inverse_std * weight + (0 if bias is None else bias)).astype(x.dtype), inverse_std


@wrong("extremes", "sums/of_4096_ones/float16")
class SumsInFloat16(WithFloat16):
    def linear_weight_backward(self, grad, x):
        rows, inputs = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        return np.cumsum(rows[:, :, None] * inputs[:, None, :], axis=0)[-1]


@wrong("extremes", "65537_samples/float32")
class SampleIndexWrapsAt16Bits(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        return super().rope(x[np.arange(len(x)).astype(np.uint16)], cos, sin, interleaved)


@wrong("extremes", "bias_before_rounding/float16")
class BiasAddedAfterRounding(WithFloat16):
    def linear(self, x, weight, bias):
        return super().linear(x, weight, None) + (0 if bias is None else bias)
