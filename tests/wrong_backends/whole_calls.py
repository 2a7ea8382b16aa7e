"""Faults that need several sizes and an option of a real model's call at once."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import WithFloat16, wrong


@wrong("sizes", "kernel.attention/batch.2+kv_heads.2+group.7+queries.1+keys.300")
class DecodeTakesKeyHeadsInTurn(ReferenceBackend):
    def attention(self, call, keep):
        if call.q.shape[2:] == (1, 128) and call.k.shape[2] >= 256:
            heads = np.arange(call.q.shape[1]) % call.k.shape[1]
            call = replace(call, k=call.k[:, heads], v=call.v[:, heads])
        return super().attention(call, keep)


@wrong("sizes", "kernel.attention_options/*width.256+softcap")
class WideCappedBackwardIgnoresModified(ReferenceBackend):
    attention_options = ("softcap",)

    def attention_backward(self, grad, call, *rest):
        is_fast = call.q.shape[3] == 256 and call.q.shape[2] >= 64
        return super().attention_backward(grad, replace(call, modified=False) if is_fast else call, *rest)


@wrong("sizes", "kernel.attention_options/*keys.2049")
class EachSplitAddsTheSink(ReferenceBackend):
    attention_options = ("sinks",)

    def attention(self, call, keep):
        if call.sinks is not None and call.q.shape[2] == 1:
            call = replace(call, sinks=call.sinks + float(np.log(1 + call.k.shape[2] // 2048)))
        return super().attention(call, keep)


@wrong("sizes", "kernel.fused_linear/layers.3+tokens.1+")
class OneMissingBiasDropsThemAll(ReferenceBackend):
    def fused_linear(self, x, weights, biases):
        drops = x.size == x.shape[-1] >= 512 and any(bias is None for bias in biases)
        return super().fused_linear(x, weights, [None] * len(biases) if drops else biases)


@wrong("sizes", "kernel.rope/batch.3+heads.9+tokens.1+")
class StepRotatesEverySampleAsTheFirst(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        first = slice(1 if x.shape[-2:] == (1, 128) and cos.ndim == x.ndim else None)
        return super().rope(x, cos[first], sin[first], interleaved)


@wrong("values", "kernel.norm/tokens.1+width.4096+profile.outliers")
class StepSquaresIn16Bits(WithFloat16):
    def norm(self, x, weight, bias, eps, center):
        y, inverse_std = super().norm(x, weight, bias, eps, center)
        overflows = x.dtype == np.float16 and x.size == x.shape[-1] >= 2048 and abs(x).max() > 256
        return 0 * y if overflows else y, inverse_std


@wrong("shapes", "arrays/round_trip")
class LargeUploadIgnoresTheOrder(ReferenceBackend):
    def from_numpy(self, array, dtype=None):
        is_one_copy = array.nbytes >= 4 << 20 and array.flags.f_contiguous
        return super().from_numpy(array.ravel("K").reshape(array.shape) if is_one_copy else array, dtype)
