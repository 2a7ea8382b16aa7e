"""Launches the kernels of the gated delta rule. The parallel part of its chunked form is the shared code, on BLAS."""

from headwise.backend import Array
from headwise_cupy._gpu import Gpu, blocks_for
from headwise_cupy._programs import Program

# These repeat constants of delta_rule.cu.
_STEP_COLUMNS, _SCAN_COLUMNS, _CHUNK, _MOST_KEY_WIDTH = 32, 16, 32, 256


class FusedDeltaRule(Gpu):
    delta_chunk, delta_span, delta_elements = _CHUNK, 4096, 1 << 27  # few, large launches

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
        batch, heads, _, width = state.shape
        out, after = self._empty(v.shape, state.dtype), self._empty(state.shape, state.dtype)
        blocks = batch * heads * blocks_for(width, _STEP_COLUMNS)
        arguments = (q, k, v, log_alpha, beta, state, float(scale), bool(decay_first), out, after)
        self._launch(Program("delta_rule", self._real(state)), "delta_step", blocks, *arguments)
        return out, after

    def delta_rule_scan(self, w: Array, u: Array, k: Array, decay: Array, state: Array) -> tuple[Array, Array]:
        if not _fits(k):
            return super().delta_rule_scan(w, u, k, decay, state)
        return self._scan(w, k, u, decay, None, state, 1)

    def delta_rule_scan_backward(
        self, w: Array, k: Array, decay: Array, d_u: Array, d_read: Array, d_state: Array
    ) -> tuple[Array, Array]:
        if not _fits(k):
            return super().delta_rule_scan_backward(w, k, decay, d_u, d_read, d_state)
        return self._scan(k, w, d_u, decay, d_read, d_state, -1)

    def _scan(
        self, read: Array, write: Array, base: Array, decay: Array, added: Array | None, first: Array, direction: int
    ) -> tuple[Array, Array]:
        """See `delta_scan`. With a `direction` of -1, the last chunk comes first."""
        updates, states = self._empty(base.shape, base.dtype), self._empty((len(base) + 1, *first.shape), base.dtype)
        operands = [None if x is None else x[::direction] for x in (read, write, base, decay, added)]
        arguments = (*operands, first, float(-direction), updates[::direction], states[::direction])
        blocks = first.shape[0] * blocks_for(first.shape[2], _SCAN_COLUMNS)
        self._launch(Program("delta_rule", self._real(base)), "delta_scan", blocks, *arguments)
        return updates, states


def _fits(k: Array) -> bool:
    return bool(k.shape[2] <= _CHUNK and k.shape[3] <= _MOST_KEY_WIDTH)
