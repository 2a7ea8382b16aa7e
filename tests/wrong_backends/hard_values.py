"""Faults on fast paths, which only the values of real checkpoints bring out."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend
from headwise.backend._formulas.attention import DenseAttention
from wrong_backends import WithFloat16, wrong
from wrong_backends.sizes import is_fast


class OwnSoftmax(ReferenceBackend):
    """At the widths of a fast path, `powers(dense)` stands for exp(scores - maximum)."""

    def attention(self, call, keep):
        if not is_fast(call):
            return super().attention(call, keep)
        dense = DenseAttention(self, call)
        powers = self.powers(dense).astype(dense.v.dtype)
        total = powers.sum(axis=-1, keepdims=True)
        return (powers @ dense.v / np.where(total == 0, 1, total)).astype(call.q.dtype), None


def peak(scores):
    largest = scores.max(axis=-1, keepdims=True)
    return np.where(largest == -np.inf, 0, largest)


@wrong("values", "kernel.attention/*profile.ramp")
class SoftmaxKeepsTheMaximumOfItsFirstTile(OwnSoftmax):
    def powers(self, dense):
        first = dense.scores[..., :128].max(axis=-1, keepdims=True)
        return np.exp(np.minimum(dense.scores - np.where(first == -np.inf, peak(dense.scores), first), 80))


@wrong("values", "kernel.attention/*profile.ramp")
class MaximumTakenBeforeTheMask(OwnSoftmax):
    def powers(self, dense):
        return np.exp(dense.scores - np.maximum(peak(dense.scores), peak(dense.raw * dense.call.scale)))


@wrong("values", "kernel.attention/*profile.sink")
class TilesFarBelowTheMaximumAreSkipped(OwnSoftmax):
    def powers(self, dense):
        shifted = dense.scores - peak(dense.scores)
        for start in range(0, shifted.shape[-1], 64):
            tile = shifted[..., start : start + 64]
            tile[tile.max(axis=-1) < -12] = -np.inf
        return np.exp(shifted)


@wrong("values", "kernel.attention/*profile.far")
class RunningMaximumStartsAtMinus50000(OwnSoftmax):
    def powers(self, dense):
        return np.exp(dense.scores - np.maximum(peak(dense.scores), -5e4))


@wrong("values", "kernel.attention/*queries.1+*profile.spike")
class SplitsOfTheKeysShareTheLastMaximum(OwnSoftmax):
    def powers(self, dense):
        is_split = dense.q.shape[2] == 1 and dense.k.shape[2] > 512 and dense.call.visibility.is_banded
        return np.exp(dense.scores - peak(dense.scores[..., -64:] if is_split else dense.scores))


@wrong("values", "kernel.attention/*profile.far*/float16")
class RawScoresStoredInFloat16(OwnSoftmax, WithFloat16):
    def powers(self, dense):
        overflows = np.isinf(dense.raw.astype(dense.call.q.dtype))
        return np.exp(np.where(overflows, np.nan, dense.scores - peak(dense.scores)))


@wrong("values", "kernel.attention/*profile.high")
class BackwardClampsTheLogSumExp(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        dense = DenseAttention(self, call)
        if is_fast(call):
            dense.weights = dense.weights * np.exp(np.clip(peak(dense.scores) - 88, 0, 1))
        return dense.backward(grad, want_bias)


@wrong("values", "kernel.attention/*signal.faint")
class BackwardSkipsRowsWithAFaintGradient(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        faint = is_fast(call) & (abs(grad).max(axis=-1, keepdims=True) < 1e-6)
        return super().attention_backward(np.where(faint, 0, grad), call, out, saved, want_bias)


@wrong("values", "kernel.attention/*profile.last_token")
class BackwardStopsAtTheFirstTileOfZeros(ReferenceBackend):
    def attention_backward(self, grad, call, out, saved, want_bias):
        stops = is_fast(call) and not grad[:, :, :64].any()
        return super().attention_backward(0 * grad if stops else grad, call, out, saved, want_bias)


@wrong("values", "kernel.attention/*profile.nan")
class FastPathHidesNan(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(replace(call, q=np.nan_to_num(call.q)) if is_fast(call) else call, keep)


@wrong("values", "kernel.norm/*profile.off_center")
class WideVarianceInOnePass(ReferenceBackend):
    def norm(self, x, weight, bias, eps, center):
        if not center or x.shape[-1] < 512:
            return super().norm(x, weight, bias, eps, center)
        mean = x.mean(axis=-1, keepdims=True)
        inverse_std = (np.maximum((x * x).mean(axis=-1, keepdims=True) - mean * mean, 0) + eps) ** -0.5
        return (x - mean) * inverse_std * weight + (0 if bias is None else bias), inverse_std


@wrong("values", "kernel.norm/*profile.outliers")
class WideNormClipsItsInput(ReferenceBackend):
    def norm(self, x, weight, *rest):
        return super().norm(np.clip(x, -1e4, 1e4) if x.shape[-1] >= 512 else x, weight, *rest)


@wrong("values", "kernel.norm/*profile.outliers")
class NormBackwardDividesByTheWeight(ReferenceBackend):
    def norm_backward(self, grad, x, weight, inverse_std, center):
        return super().norm_backward(
            grad, x * (weight / weight) if x.shape[-1] >= 512 else x, weight, inverse_std, center
        )


@wrong("values", "kernel.linear/*profile.outliers")
class MatmulInTwoFloat16Halves(ReferenceBackend):
    def linear(self, x, weight, bias):
        return super().linear(np.clip(x, -65504, 65504) if weight.size >= 1 << 16 else x, weight, bias)


@wrong("values", "kernel.linear/*profile.sparse")
class SparseInputsLoseTheirLastColumns(ReferenceBackend):
    def linear(self, x, weight, bias):
        is_sparse = x.shape[-1] >= 512 and (x == 0).mean() > 0.9
        return super().linear(x * (np.arange(x.shape[-1]) < 512) if is_sparse else x, weight, bias)


@wrong("values", "kernel.activation/*profile.large")
class WideGateClampsItsInput(ReferenceBackend):
    def gated_activation(self, gate, up, kind):
        return super().gated_activation(np.minimum(gate, 88) if gate.shape[-1] >= 1024 else gate, up, kind)


@wrong("values", "kernel.activation/*profile.zeros")
class WideIdentityRuleDividesByZero(ReferenceBackend):
    def activation_backward(self, grad, x, kind, modified):
        if modified and x.shape[-1] >= 1024 and kind not in ("sigmoid", "tanh"):
            return super().activation_backward(grad, x, kind, modified) * (x / x)
        return super().activation_backward(grad, x, kind, modified)


@wrong("values", "kernel.rope/*profile.positions")
class SlowPairsAreNotRotated(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        is_slow = (x.shape[-2] >= 64) & (abs(sin).max(axis=-2, keepdims=True) < 0.01) & (x.shape[-1] >= 64)
        return super().rope(x, cos, np.where(is_slow, 0, sin), interleaved)


@wrong("values", "kernel.delta_rule/*profile.forgetful")
class WideChunksDivideByTheirDecay(ReferenceBackend):
    def delta_rule(self, call, keep):
        out, state, saved = super().delta_rule(call, keep)
        decay = np.exp(np.nan_to_num(call.log_alpha, neginf=0).clip(-30)[:, :, :32].sum(axis=-1) / 2.5)[..., None, None]
        return out * (decay / decay) if call.q.shape[3] >= 64 else out, state, saved


@wrong("values", "kernel.delta_rule/*profile.similar_keys")
class WideChunksCutTheirSeriesShort(ReferenceBackend):
    """The inverse of a chunk's triangular system, as a series that converges only for keys that are unlike."""

    def delta_rule(self, call, keep):
        out, state, saved = super().delta_rule(call, keep)
        k = call.k[:, :, :32]
        rest = np.linalg.matrix_power(np.tril(call.beta[:, :, :32, None] * k @ k.mT, -1), 16)
        return out + abs(rest).max().astype(out.dtype) * (call.q.shape[3] >= 64), state, saved
