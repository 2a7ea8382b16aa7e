"""Faults in paths that only the sizes of real models take."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from wrong_backends import WithFloat16, wrong


def is_fast(call):
    return call.q.shape[3] == call.v.shape[3] and call.q.shape[3] in (64, 128)


@wrong("sizes", "kernel.attention/*width.64+window")
class FastPathDropsTheWindow(ReferenceBackend):
    def attention(self, call, keep):
        if is_fast(call) and call.visibility.is_banded and call.bias is None:
            call = replace(call, visibility=replace(call.visibility, window=None))
        return super().attention(call, keep)


@wrong("sizes", "kernel.attention/*width.128+mask")
class FastPathDropsTheMaskAndTheBias(ReferenceBackend):
    def attention(self, call, keep):
        if is_fast(call):
            call = replace(call, visibility=replace(call.visibility, mask=None), bias=None)
        return super().attention(call, keep)


@wrong("sizes", "kernel.attention/*width.64+pads*/float16")
class HalfPrecisionBackwardIgnoresPads(WithFloat16):
    def attention_backward(self, grad, call, out, saved, want_bias):
        if is_fast(call) and grad.dtype == np.float16:
            call = replace(call, visibility=replace(call.visibility, key_mask=None))
        return super().attention_backward(grad, call, out, saved, want_bias)


@wrong("sizes", "kernel.attention/*width.96")
class ScaleOf128AtWidth96(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, scale=128**-0.5) if call.q.shape[3] == 96 else call, keep)


@wrong("sizes", "kernel.attention/*kv_heads.8+group.8")
class HeadIndexOfFourBits(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, q=call.q[:, np.arange(call.q.shape[1]) & 15]), keep)


@wrong("sizes", "kernel.attention/*keys.32769")
class KeyIndexOf15BitsOnTheWayBack(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        misread = replace(call, v=call.v[:, :, np.arange(call.v.shape[2]) % 2**15])
        return super().attention_backward(grad, misread, out, saved, want_bias)


@wrong("values", "kernel.attention/*profile.high")
class FastPathSkipsTheMaximum(ReferenceBackend):
    def attention(self, call, keep):
        out, saved = super().attention(call, keep)
        if is_fast(call) and call.q.shape[1] == call.k.shape[1]:
            total = np.exp(call.scale * call.q @ call.k.mT).sum(axis=-1, keepdims=True)
            out = out * total / total
        return out, saved


@wrong("sizes", "kernel.norm/*width.4096")
class NormBackwardStopsAt2048Channels(ReferenceBackend):
    def norm_backward(self, grad, x, weight, inverse_std, center):
        d_x = super().norm_backward(grad, x, weight, inverse_std, center)
        d_x[..., 2048:] = 0
        return d_x


@wrong("sizes", "kernel.linear/*outputs.129280")
class OutputIndexOf16Bits(ReferenceBackend):
    def linear(self, x, weight, bias):
        return super().linear(x, weight[np.arange(len(weight)).astype(np.uint16)], bias)


@wrong("sizes", "kernel.rope/*tokens.8193")
class AnglesFromATableOf8192(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        rows = np.minimum(np.arange(cos.shape[-2]), 8191)
        return super().rope(x, cos[..., rows, :], sin[..., rows, :], interleaved)


@wrong("sizes", "kernel.activation/*kind.gelu+")
class WideGeluByItsApproximation(ReferenceBackend):
    def gated_activation(self, gate, up, kind):
        return super().gated_activation(gate, up, "gelu_tanh" if kind == "gelu" and up.shape[-1] > 2048 else kind)


@wrong("sizes", "kernel.arrays/*start.32768")
class CacheWrapsAt32768(ReferenceBackend):
    def write_rows(self, buffer, start, rows):
        return super().write_rows(buffer, start % 2**15, rows)


class _Namespace:
    """NumPy, with some functions replaced."""

    def __init__(self, **functions):
        vars(self).update(functions)

    def __getattr__(self, name):
        return getattr(np, name)


@wrong("sizes", "layer.windows/")
class MaskOfTheFirst32Samples(ReferenceBackend):
    def attention(self, call, keep):
        if (mask := call.visibility.mask) is not None:
            call = replace(call, visibility=replace(call.visibility, mask=mask[np.arange(len(mask)) % 32]))
        return super().attention(call, keep)


@wrong("sizes", "layer.convolution/")
class FlipStopsAt4096Columns(ReferenceBackend):
    xp = _Namespace(flip=lambda x, axis: np.concatenate([np.flip(x[..., :4096], axis), x[..., 4096:]], axis=-1))


@wrong("sizes", "layer.cache/kind.latent")
class LargeTakeMovesNothing(ReferenceBackend):
    xp = _Namespace(
        take=lambda x, index, axis: x if x.shape[-1] >= 256 and len(x) == len(index) else x.take(index, axis)
    )


@wrong("sizes", "kernel.delta_rule/*heads.64")
class StateGradientOfTheFirst32Heads(ReferenceBackend):
    def delta_rule_backward(self, grad, grad_state, call, saved, hold_gates):
        return super().delta_rule_backward(grad, grad_state[:, np.arange(grad.shape[1]) % 32], call, saved, hold_gates)


def prefix_of(call):
    return call.k.shape[2] - call.q.shape[2]


@wrong("sizes", "kernel.attention/queries.128+keys.148+width.64/")
class CausalBackwardRoundsThePrefixToATile(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        seen, queries = call.visibility, call.q.shape[2]
        if is_fast(call) and seen.causal and seen.is_banded and queries % 64 == 0 and prefix_of(call) > 0:
            first_query = np.maximum(np.arange(call.k.shape[2]) // 64 * 64 - prefix_of(call) // 64 * 64, 0)
            call = replace(
                call, visibility=replace(seen, mask=(np.arange(queries)[:, None] >= first_query)[None, None])
            )
        return super().attention_backward(grad, call, out, saved, want_bias)


@wrong("sizes", "kernel.attention/*keys.276*window")
class WindowAfterAPrefixCountsFromTheFirstQuery(ReferenceBackend):
    def attention(self, call, keep):
        seen = call.visibility
        if is_fast(call) and seen.window and call.q.shape[2] >= 64 and prefix_of(call) > 0:
            call = replace(call, visibility=replace(seen, window=seen.window + prefix_of(call)))
        return super().attention(call, keep)


@wrong("sizes", "kernel.linear/*inputs.576+outputs.576")
class SquareWeightIsNotTransposedOnTheWayBack(ReferenceBackend):
    def linear_backward(self, grad, weight):
        return super().linear_backward(grad, weight.T if len(weight) == weight.shape[1] >= 512 else weight)


@wrong("sizes", "kernel.arrays/*start.253")
class WriteStopsAtTheEndOfAPage(ReferenceBackend):
    def write_rows(self, buffer, start, rows):
        return super().write_rows(buffer, start, rows[..., : -start % 256, :] if start % 256 else rows)
