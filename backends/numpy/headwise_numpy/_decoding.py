"""The products of one decoding step, made by a team of threads that is called up by the first large one."""

import weakref
from contextlib import ExitStack
from itertools import count

import numpy as np

from headwise.backend import Array
from headwise_numpy._threads import Workers

_LEAST_WEIGHTS = 1 << 16
_MOST_HELPERS = 7  # a few cores draw all the bandwidth that there is
_step_before: list[weakref.ref[Array]] = []  # the weights that it used, in order


class Step(ExitStack):
    """A context that dismisses its helpers when it ends."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers
        self._weights: list[Array] = []

    def takes(self, x: Array, weight: Array) -> bool:
        return bool(
            x.size == weight.shape[1]
            and weight.size >= _LEAST_WEIGHTS
            and x.dtype == weight.dtype == np.float32
            and weight.flags.c_contiguous
            and weight.flags.aligned
        )

    def product(self, x: Array, weight: Array) -> Array:
        if not self._weights:
            self._call_up()
        self._weights.append(weight)
        y = np.empty(len(weight), np.float32)
        self._multiply(self._board, weight, x.flatten(), y)
        return y.reshape(*x.shape[:-1], -1)

    def _call_up(self) -> None:
        from headwise_numpy._compiled import team

        self._multiply, self._board = team.multiply, team.new_board()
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
