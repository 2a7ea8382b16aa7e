"""One step of a generation: compiled kernels, and a team of threads that the first large product calls up."""

import weakref
from contextlib import ExitStack
from itertools import count

import numpy as np

from headwise.backend import Array, AttentionCall
from headwise_numpy._loops import MOST_LANES, loops
from headwise_numpy._products import Matrix
from headwise_numpy._threads import Workers

MOST_HELPERS = 7  # a few cores draw all the bandwidth that there is
_step_before: list[weakref.ref[Array]] = []  # the weights that it used, in order


class Step(ExitStack):
    """A context that dismisses its helpers when it ends. `long` says that even tiny kernels repay compiling."""

    def __init__(self, workers: Workers, long: bool) -> None:
        super().__init__()
        self._workers, self.long = workers, long
        self._weights: list[Array] = []

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if not self._weights:
            self._call_up()
        matrix, y = Matrix.of(weight), np.empty(len(weight), np.float32)
        self._weights.append(weight)
        loops("team").multiply(self._board, matrix.raw, matrix.kind, x.ravel(), y)
        if bias is not None:
            y += bias
        return y.reshape(*x.shape[:-1], -1)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
        y, inverse_std = np.empty(x.shape, np.float32), np.empty((1,) * x.ndim, np.float32)
        loops("norms").norm(x.ravel()[None], weight.ravel(), eps, False, y.reshape(1, -1), inverse_std.ravel())
        return y, inverse_std

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        out = np.empty(x.shape, np.float32)
        loops("token").rope(np.ascontiguousarray(x[0, :, 0]), cos.ravel(), sin.ravel(), interleaved, out[0, :, 0])
        return out

    def silu_gate(self, gate: Array, up: Array) -> Array:
        out, gates = np.empty(gate.shape, np.float32), loops("gates")
        gates.gated(gates.SILU, *(array.ravel().reshape(-1, gates.WIDTH) for array in (gate, up, out)))
        return out

    def attention(self, call: AttentionCall) -> Array:
        out = np.empty((*call.q.shape[:3], call.v.shape[3]), np.float32)
        k, v = (x[0] if x[0, 0].flags.c_contiguous else np.ascontiguousarray(x[0]) for x in (call.k, call.v))
        scores = np.empty(k.shape[1] + MOST_LANES, np.float32)
        loops("token").attention(np.ascontiguousarray(call.q[0, :, 0]), k, v, call.scale, out[0, :, 0], scores)
        return out

    def _call_up(self) -> None:
        team = loops("team")
        self._board = np.zeros(team.BOARD_SIZE, np.int64)
        self._expected = [weight for known in _step_before if (weight := known()) is not None]  # alive while it is read
        sequence = np.zeros((len(self._expected), 3), np.int64)
        for index, weight in enumerate(self._expected):
            team.enter(sequence, index, Matrix.of(weight).raw)
        helpers, ranks = min(self._workers.count() - 1, MOST_HELPERS), count()
        self.callback(_remember, self._weights)
        self.enter_context(
            self._workers.alongside(
                lambda: team.assist(self._board, sequence, next(ranks), helpers),
                helpers,
                lambda: self._board.put(team.DISMISSED, 1),
            )
        )


def _remember(weights: list[Array]) -> None:
    _step_before[:] = [weakref.ref(weight) for weight in weights]
