"""The gated delta rule, and our relevance rule for it.

With the gates and both k's of the erase term held constant, the rule is linear in each of q, the written k and v. An
operand's relevance is its input x gradient x a share. The shares are those that AttnLRP gives softmax attention:
half to the values, and the rest split between q and k.
"""

from typing import NamedTuple

from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array, DeltaRuleCall, DeltaRuleSignals


class _Shares(NamedTuple):
    q: float
    k: float
    v: float
    state: float


_OF_OUTPUT = _Shares(0.25, 0.25, 0.5, 0.75)
_OF_FINAL_STATE = _Shares(0.0, 0.5, 0.5, 1.0)
_VALUES_ONLY = _Shares(0.0, 0.0, 1.0, 1.0)


class DeltaRuleOp(Op):
    """Takes q, k, v, log_alpha, beta and an initial state or None. Gives the output and, if asked, the final state."""

    def __init__(self, scale: float, decay_first: bool, *, gives_state: bool) -> None:
        self.scale, self.decay_first, self.gives_state = scale, decay_first, gives_state

    def forward(
        self, tape: Tape, q: Array, k: Array, v: Array, log_alpha: Array, beta: Array, state: Array | None
    ) -> Array | tuple[Array, Array]:
        backend = tape.backend
        self.given = (q, k, v, log_alpha, beta, state)
        out, final, self.saved = backend.delta_rule(self._call(tape), tape.recording and not tape.cached)
        self.out = out if tape.keeps_everything else None
        self.final_state = final if tape.keeps_everything or tape.cached else None
        return (out, final) if self.gives_state else out

    def gradient(self, walk: Walk, grad: Array | None, grad_state: Array | None = None) -> Signals:
        pairs = zip(self._backward(walk, grad, grad_state, False), self.given, strict=True)
        return tuple(None if operand is None else walk.backend.cast(d, operand.dtype) for d, operand in pairs)

    def modified_gradient(self, walk: Walk, grad: Array | None, grad_state: Array | None = None) -> Signals:
        if walk.holds_gates:
            passes = [(_VALUES_ONLY, grad, grad_state)]
        else:
            passes = [(_OF_OUTPUT, grad, None), (_OF_FINAL_STATE, None, grad_state)]
        totals: dict[str, Array] = {}
        for shares, on_output, on_state in passes:
            if on_output is not None or on_state is not None:
                gradients = self._backward(walk, on_output, on_state, True)
                for name, share in shares._asdict().items():
                    if share:
                        part = getattr(gradients, name) * share
                        totals[name] = totals[name] + part if name in totals else part
        return tuple(totals.get(name) for name in DeltaRuleSignals._fields)

    def relevance(self, walk: Walk, relevance: Array | None, on_state: Array | None = None) -> Signals:
        pairs = ((relevance, self.out), (on_state, self.final_state))
        signals = self.modified_gradient(walk, *(None if r is None else walk.over(r, z) for r, z in pairs))
        return tuple(
            None if signal is None or operand is None else walk.backend.widen(operand) * signal
            for signal, operand in zip(signals, self.given, strict=True)
        )

    def _call(self, place: Tape | Walk) -> DeltaRuleCall:
        backend, (q, k, v, log_alpha, beta, state) = place.backend, self.given
        if state is None:
            state = backend.zeros((*k.shape[:2], k.shape[3], v.shape[3]), backend.widen(v[:, :, :1, :]).dtype)
        return DeltaRuleCall(q, k, v, log_alpha, beta, backend.widen(state), self.scale, self.decay_first)

    def _backward(self, walk: Walk, grad: Array | None, grad_state: Array | None, hold: bool) -> DeltaRuleSignals:
        call, zeros_like = self._call(walk), walk.backend.xp.zeros_like
        grad = zeros_like(call.v) if grad is None else grad
        grad_state = zeros_like(call.state) if grad_state is None else grad_state
        return walk.backend.delta_rule_backward(grad, grad_state, call, self.saved, hold)
