"""Faults in the gated delta rule."""

from dataclasses import replace

import numpy as np

from headwise.backend import ReferenceBackend, TiledBackend
from wrong_backends import wrong


class Chunked(TiledBackend, ReferenceBackend):
    pass


@wrong("forward", "delta_rule.decay_last/oracle")
class AlwaysDecaysFirst(ReferenceBackend):
    def delta_rule(self, call, keep):
        return super().delta_rule(replace(call, decay_first=True), keep)


@wrong("forward", "delta_rule.tail")
class TailDecayFromAPaddingSlot(Chunked):
    def delta_rule(self, call, keep):
        self.has_tail = call.q.shape[2] % self.delta_chunk
        return super().delta_rule(call, keep)

    def delta_rule_scan(self, w, u, k, decay, state):
        if self.has_tail:
            decay = np.concatenate([decay[:-1], np.ones_like(decay[-1:])])
        return super().delta_rule_scan(w, u, k, decay, state)


@wrong("sizes", "kernel.delta_rule/*tokens.1025")
class StateLostAfter1024Tokens(Chunked):
    def delta_rule(self, call, keep):
        log_alpha = call.log_alpha.copy()
        log_alpha[:, :, 1024::1024] = -np.inf
        return super().delta_rule(replace(call, log_alpha=log_alpha), keep)


@wrong("sizes", "kernel.delta_rule/*tokens.1+width.128")
class StepReadsOnly64KeyChannels(ReferenceBackend):
    def delta_rule_step(self, q, *rest):
        return super().delta_rule_step(q * (np.arange(q.shape[-1]) < 64), *rest)


@wrong("cache", "gated_delta.qwen/splits")
class StateUsedOnlyForOneToken(ReferenceBackend):
    def delta_rule(self, call, keep):
        return super().delta_rule(call if call.q.shape[2] == 1 else replace(call, state=0 * call.state), keep)


@wrong("unmodified", "delta_rule.contract.1")
class StepUpdatesTheStateInPlace(ReferenceBackend):
    def delta_rule_step(self, q, k, v, log_alpha, beta, state, *options):
        out, state[...] = super().delta_rule_step(q, k, v, log_alpha, beta, state, *options)
        return out, state


@wrong("gradient", "delta_rule*differences.final_state")
class GateGradientMissesTheFinalState(ReferenceBackend):
    def delta_rule_backward(self, grad, grad_state, *rest):
        partial = super().delta_rule_backward(grad, 0 * grad_state, *rest)
        return super().delta_rule_backward(grad, grad_state, *rest)._replace(log_alpha=partial.log_alpha)


@wrong("sizes", "kernel.delta_rule/*tokens.131")
class ReverseScanWithoutItsDecay(Chunked):
    def delta_rule_scan_backward(self, w, k, decay, *rest):
        return super().delta_rule_scan_backward(w, k, np.ones_like(decay), *rest)


@wrong("relevance", "delta_rule.decay_first/oracle")
class ErasingKeysGetRelevance(ReferenceBackend):
    def delta_rule_backward(self, grad, grad_state, call, saved, hold_gates):
        return super().delta_rule_backward(grad, grad_state, call, saved, False)


@wrong("extremes", "delta_rule.decay_first.mixed_ends/float32")
class DecaysFromARunningSum(ReferenceBackend):
    def delta_rule(self, call, keep):
        running = np.cumsum(np.maximum(call.log_alpha, -1e4), axis=2)
        return super().delta_rule(replace(call, log_alpha=np.diff(running, prepend=0 * running[..., :1])), keep)


@wrong("extremes", "delta_rule.decay_first.mixed_ends")
class MinusInfinityGivesNan(ReferenceBackend):
    def delta_rule(self, call, keep):
        log_alpha = np.where(np.isinf(call.log_alpha), np.nan, call.log_alpha)  # as -inf - -inf does
        return super().delta_rule(replace(call, log_alpha=log_alpha), keep)


@wrong("extremes", "delta_rule/state_is_float32")
class StateIn16Bits(ReferenceBackend):
    dtypes = ("float32", "float64", "float16")

    def delta_rule(self, call, keep):
        out, state, saved = super().delta_rule(call, keep)
        return out, state.astype(call.v.dtype).astype(state.dtype), saved


@wrong("strides", "delta_rule.contract/transposed")
class StateAssumedPacked(ReferenceBackend):
    def delta_rule(self, call, keep):
        return super().delta_rule(replace(call, state=call.state.ravel("K").reshape(call.state.shape)), keep)
