"""The products of one decoding step, made by a team of threads that is called up by the first large one."""

from contextlib import ExitStack
from functools import cache
from itertools import count
from typing import Any

import numpy as np

from headwise.backend import Array
from headwise_numpy._threads import Workers

_LEAST_WEIGHTS = 1 << 16
_MOST_HELPERS = 7  # a few cores draw all the bandwidth that there is


class Step(ExitStack):
    """A context that dismisses its helpers when it ends."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers, self._called_up = workers, False

    def takes(self, x: Array, weight: Array) -> bool:
        return bool(
            x.size == weight.shape[1]
            and weight.size >= _LEAST_WEIGHTS
            and x.dtype == weight.dtype == np.float32
            and weight.flags.c_contiguous
            and weight.flags.aligned
        )

    def product(self, x: Array, weight: Array) -> Array:
        team, board = _team_and_board(self._workers)
        if not self._called_up:
            self._called_up = True
            self.enter_context(self._workers.turn)  # one step at a time has the board
            helpers, ranks = min(self._workers.count() - 1, _MOST_HELPERS), count()
            team.set_dismissed(board, False)
            self.enter_context(
                self._workers.alongside(
                    lambda: team.assist(board, next(ranks), helpers), helpers, lambda: team.set_dismissed(board, True)
                )
            )
        y = np.empty(len(weight), np.float32)
        team.multiply(board, weight, x.flatten(), y)
        return y.reshape(*x.shape[:-1], -1)


@cache
def _team_and_board(workers: Workers) -> tuple[Any, Array]:
    from headwise_numpy._compiled import team

    return team, team.new_board()
