"""One step of a long generation: compiled kernels, and a team of threads that the first large product calls up."""

import weakref
from contextlib import ExitStack
from itertools import count

import numpy as np

from headwise.backend import Array, AttentionCall
from headwise_numpy._compiled import gates, norms, team, token
from headwise_numpy._compiled.vectors import LANES
from headwise_numpy._threads import Workers

_MOST_HELPERS = 7  # a few cores draw all the bandwidth that there is
_step_before: list[weakref.ref[Array]] = []  # the weights that it used, in order


class Step(ExitStack):
    """A context that dismisses its helpers when it ends."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers
        self._weights: list[Array] = []
        self._board = team.new_board()

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if not self._weights:
            self._call_up()
        self._weights.append(weight)
        y = np.empty(len(weight), np.float32)
        team.multiply(self._board, weight, x.ravel(), y)
        if bias is not None:
            y += bias
        return y.reshape(*x.shape[:-1], -1)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        y, inverse_std = np.empty(x.shape, np.float32), np.empty((1,) * x.ndim, np.float32)
        norms.rms_norm(x.ravel()[None], weight.ravel(), eps, y.reshape(1, -1), inverse_std.ravel())
        return y, inverse_std

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        out = np.empty(x.shape, np.float32)
        token.rope(x, cos, sin, interleaved, out)
        return out

    def silu_gate(self, gate: Array, up: Array) -> Array:
        out = np.empty(gate.shape, np.float32)
        gates.silu_gate(gate.ravel().reshape(-1, LANES), up.ravel().reshape(-1, LANES), out.reshape(-1, LANES))
        return out

    def attention(self, call: AttentionCall) -> Array:
        out = np.empty((*call.q.shape[:3], call.v.shape[3]), np.float32)
        token.attention(call.q, call.k, call.v, call.scale, out)
        return out

    def _call_up(self) -> None:
        self._expected = [weight for known in _step_before if (weight := known()) is not None]  # alive while it is read
        sequence, helpers, ranks = team.sequence(self._expected), min(self._workers.count() - 1, _MOST_HELPERS), count()
        self.callback(_remember, self._weights)
        self.enter_context(
            self._workers.alongside(
                lambda: team.assist(self._board, sequence, next(ranks), helpers),
                helpers,
                lambda: team.dismiss(self._board),
            )
        )


def _remember(weights: list[Array]) -> None:
    _step_before[:] = [weakref.ref(weight) for weight in weights]
