"""Faults in attention kernels that latent attention brings out."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import wrong


@wrong("forward", "mla.deepseek/")
class KeysCutToTheWidthOfValues(ReferenceBackend):
    def attention(self, call, keep):
        width = call.v.shape[3]
        return super().attention(replace(call, q=call.q[..., :width], k=call.k[..., :width]), keep)


@wrong("cache", "mla.deepseek/splits")
class ScaleFromTheWidthOfTheLatent(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, scale=call.q.shape[3] ** -0.5), keep)


@wrong("cache", "mla.wide")
class ScoresOfTheFirst256Channels(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, q=call.q[..., :256], k=call.k[..., :256]), keep)


@wrong("cache", "egmla.causal/splits")
class KeysScaledInPlaceAndPutBack(ReferenceBackend):
    """Harmless until the keys are also the values."""

    def attention(self, call, keep):
        np.multiply(call.k, 2, out=call.k)
        result = super().attention(replace(call, scale=call.scale / 2), keep)
        np.divide(call.k, 2, out=call.k)
        return result


@wrong("cache", "egmla.causal/masked_steps")
class OneMaskForEachKvHead(ReferenceBackend):
    def attention(self, call, keep):
        seen, group = call.visibility, call.q.shape[1] // call.k.shape[1]
        if seen.mask is not None and call.k.shape[1] == 1:
            call = replace(call, visibility=replace(seen, mask=seen.mask[:, ::group]))
        return super().attention(call, keep)
