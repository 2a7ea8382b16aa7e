"""The kernels of the gated delta rule. Each default is the token loop.

S_t = a_t S_{t-1} + b_t k_t (v_t - P_t^T k_t)^T        o_t = scale * S_t^T q_t

The prediction reads `P_t = a_t S_{t-1}` if `decay_first`, else `P_t = S_{t-1}`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from headwise.backend._arrays import ArrayLibrary
from headwise.backend._types import Array


@dataclass(frozen=True)
class DeltaRuleCall:
    """The operands of the rule. Arrays may have any strides, and must not be written to.

    q, k and v share a dtype. Where it has 16 bits, each gate has either that dtype or float32.
    """

    q: Array  # (N, H, L, Dk)
    k: Array  # (N, H, L, Dk)
    v: Array  # (N, H, L, Dv)
    log_alpha: Array  # (N, H, L); may hold -inf
    beta: Array  # (N, H, L)
    state: Array  # (N, H, Dk, Dv), float32 or better: S_0
    scale: float = 1.0
    decay_first: bool = True

    @property
    def sequences(self) -> tuple[Array, ...]:
        """The operands that have an entry for each token."""
        return self.q, self.k, self.v, self.log_alpha, self.beta


class DeltaRuleSignals(NamedTuple):
    """Gradients in float32 or better, each in the shape of its operand. Those of held gates are None."""

    q: Array
    k: Array
    v: Array
    log_alpha: Array | None
    beta: Array | None
    state: Array


class DeltaRuleKernels(ArrayLibrary):
    def delta_rule_step(
        self,
        q: Array,
        k: Array,
        v: Array,
        log_alpha: Array,
        beta: Array,
        state: Array,
        scale: float,
        decay_first: bool,
    ) -> tuple[Array, Array]:
        """One token: its output (N, H, Dv) and a new state. Decoding is one call of this.

        q and k are (N, H, Dk), v is (N, H, Dv) and the gates are (N, H). All have the dtype of `state`.
        """
        decayed = self.xp.exp(log_alpha)[..., None, None] * state
        error = v[..., None, :] - k[..., None, :] @ (decayed if decay_first else state)
        state = decayed + k[..., None] * (beta[..., None, None] * error)
        return scale * (q[..., None, :] @ state)[..., 0, :], state

    def delta_rule(self, call: DeltaRuleCall, keep: bool) -> tuple[Array, Array, Any]:
        """The output (N, H, L, Dv) in v's dtype, the final state in S_0's, and `saved` for `delta_rule_backward`.

        `keep` is false when no reverse kernel will follow.
        """
        state, outputs = call.state, []
        for t in range(call.q.shape[2]):
            out, state = self._advance(call, t, state)
            outputs.append(out)
        return self.cast(self.xp.stack(outputs, axis=2), call.v.dtype), state, None

    def delta_rule_backward(
        self, grad: Array, grad_state: Array, call: DeltaRuleCall, saved: Any, hold_gates: bool
    ) -> DeltaRuleSignals:
        """The gradients, from those of the output and of the final state, which has S_0's dtype.

        With `hold_gates`, the gates and both k's of the erase term `b k k^T P` are constants, so that k's gradient
        is that of the written term `b k v^T` alone. Relevance is built from this.
        """
        xp, length = self.xp, call.q.shape[2]
        states = [call.state]
        for t in range(length):
            states.append(self._advance(call, t, states[-1])[1])
        d_state, tokens = grad_state, []
        for t in reversed(range(length)):
            q, k, v, d_out = (self.widen(a[:, :, t, :, None]) for a in (call.q, call.k, call.v, grad))  # columns
            alpha, beta = xp.exp(self.widen(call.log_alpha[:, :, t, None, None])), call.beta[:, :, t, None, None]
            beta, d_out, before = self.widen(beta), call.scale * d_out, states[t]
            read = alpha * before if call.decay_first else before
            error = v - read.mT @ k
            d_state = d_state + q * d_out.mT
            d_update = d_state.mT @ k  # of b * error
            d_v = beta * d_update
            d_k = d_state @ (beta * v) if hold_gates else d_state @ (beta * error) - read @ d_v
            d_read = -k * d_v.mT
            through_decay = alpha * (d_state + d_read if call.decay_first else d_state)
            d_log_alpha, d_beta = (xp.sum(a, axis=(2, 3)) for a in (through_decay * before, d_update * error))
            tokens.append(((states[t + 1] @ d_out)[..., 0], d_k[..., 0], d_v[..., 0], d_log_alpha, d_beta))
            d_state = through_decay if call.decay_first else through_decay + d_read
        d_q, d_k, d_v, d_log_alpha, d_beta = (xp.stack(each[::-1], axis=2) for each in zip(*tokens, strict=True))
        if hold_gates:
            return DeltaRuleSignals(d_q, d_k, d_v, None, None, d_state)
        return DeltaRuleSignals(d_q, d_k, d_v, d_log_alpha, d_beta, d_state)

    def _advance(self, call: DeltaRuleCall, t: int, state: Array) -> tuple[Array, Array]:
        q, k, v, log_alpha, beta = (self.widen(a[:, :, t, ...]) for a in call.sequences)
        return self.delta_rule_step(q, k, v, log_alpha, beta, state, call.scale, call.decay_first)
