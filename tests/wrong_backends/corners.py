"""Faults that need two large sizes at once, or a large array and a second call."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import wrong

LARGE = 1 << 20


@wrong("sizes", "kernel.linear/*inputs.2048+outputs.2048")
class FewRowsOfALargeWeightLoseTheBias(ReferenceBackend):
    def linear(self, x, weight, bias):
        is_skinny = 2 <= x.size // x.shape[-1] <= 8 and min(weight.shape) >= 2048
        return super().linear(x, weight, None if is_skinny else bias)


@wrong("sizes", "kernel.rope/*tokens.513")
class LongRopeGoesBackByTheFirstSamplesAngles(ReferenceBackend):
    def rope_backward(self, grad, cos, sin, interleaved):
        if cos.ndim == 4 and grad.shape[2] >= 512 and grad.shape[3] >= 64:
            cos, sin = cos[:1], sin[:1]
        return super().rope_backward(grad, cos, sin, interleaved)


@wrong("sizes", "kernel.activation/*tokens.7+width.14336")
class WideGateTakesItsRowsForDense(ReferenceBackend):
    def gated_activation(self, gate, up, kind):
        width, size = gate.shape[-1], gate.itemsize
        if width >= 8192 and gate.ndim > 1 and gate.strides[-1] == size and gate.strides[-2] > width * size:
            gate = np.lib.stride_tricks.as_strided(gate, strides=(*gate.strides[:-2], width * size, size))
        return super().gated_activation(gate, up, kind)


@wrong("sizes", "kernel.attention/*keys.4097+width.64")
class SplitKeysIgnorePads(ReferenceBackend):
    def attention(self, call, keep):
        if call.q.shape[2] == 1 and call.k.shape[2] > 4096 and call.q.shape[3] >= 64:
            call = replace(call, visibility=replace(call.visibility, key_mask=None))
        return super().attention(call, keep)


@wrong("sizes", "kernel.delta_rule/*tokens.257")
class LongPromptStartsFromNoState(ReferenceBackend):
    def delta_rule(self, call, keep):
        if call.state.shape[2:] == (128, 128) and call.q.shape[2] >= 256:
            call = replace(call, state=np.zeros_like(call.state))
        return super().delta_rule(call, keep)


@wrong("calls", "kernel.linear/*inputs.1024+outputs.1024")
class LargeWeightIsPackedOnceForTheWayBack(ReferenceBackend):
    packed = (None, None)

    def linear_backward(self, grad, weight):
        if weight.size >= LARGE and self.packed[0] is not weight:
            self.packed = weight, weight.copy()
        return super().linear_backward(grad, self.packed[1] if weight.size >= LARGE else weight)


@wrong("calls", "deep/kernel.norm/*tokens.512+width.2048")
class LargeGradientComesInAReusedBuffer(ReferenceBackend):
    buffer = np.empty(0)

    def norm_backward(self, *arguments):
        found = super().norm_backward(*arguments)
        if found.size >= LARGE and self.buffer.shape == found.shape:
            self.buffer[...] = found
        else:
            self.buffer = found
        return self.buffer
