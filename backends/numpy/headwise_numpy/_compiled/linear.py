"""Many rows times a weight matrix, by threads that take the work as they come.

A thread packs a block of columns into its cache, and runs the rows past it. When no block is left to start, it joins
one that is under way. So a weight is seldom packed twice, and nobody waits for a core that is slow or late.
"""

import threading

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.atomics import COUNTERS, add, read, wait_for
from headwise_numpy._compiled.copies import transpose
from headwise_numpy._compiled.product import TILE_ROWS, tile
from headwise_numpy._compiled.vectors import LANES, array, compiled, helper, load, scratch, store

_PACKED, _WIDEST = 1 << 17, 192  # the most weights and columns of a block, which is to stay in the second cache
_TURN, _LEAST_JOINED = 2 * TILE_ROWS, 48  # rows: those taken at once, and the fewest that repay packing a block again
_GATHERED = 16  # rows of a matrix that are read side by side, to keep many loads in flight
_STARTED, _FINISHED, _TAKEN, _LINE = 0, 8, 16, 8  # places of counters, each on its own cache line
_IN, _OUT = array(2, "C"), array(2, "C", written=True)
_own = threading.local()


def new_counters(matrix: Array) -> Array:
    return np.zeros(_TAKEN + _LINE * _blocks(matrix)[0], np.int64)


def take_part(x: Array, matrix: Array, out: Array, counters: Array, wait: bool) -> None:
    """Work on `out = x matrix` until nothing is left to take. With `wait`, return only when all of `out` is set.

    `matrix` has at most `_PACKED / LANES` rows, whole vectors of columns, and one contiguous axis.
    """
    if not hasattr(_own, "packed"):
        _own.packed = scratch(_PACKED // LANES, LANES)
    _take_part(x, matrix, out, counters, wait, _own.packed)


@helper
def _blocks(matrix: Array) -> tuple[int, int]:
    """How many there are, and their width."""
    width = min(_PACKED // len(matrix), _WIDEST) // LANES * LANES
    return -(-matrix.shape[1] // width), width


@compiled(array(2), _OUT)
def _pack(block: Array, packed: Array) -> None:
    """Lay the block's strips of LANES columns one after another."""
    depth = len(block)
    if block.strides[1] == 4:
        for first in range(0, depth, _GATHERED):
            for strip in range(block.shape[1] // LANES):
                for k in range(first, min(first + _GATHERED, depth)):
                    store(packed, strip * depth + k, 0, load(block, k, strip * LANES))
        return
    for strip in range(block.shape[1] // LANES):
        transpose(block[:, strip * LANES : (strip + 1) * LANES].T, packed[strip * depth :])


@compiled(_IN, array(2), _OUT, COUNTERS, _OUT, types.intp)
def _work_on(x: Array, matrix: Array, out: Array, counters: Array, packed: Array, block: int) -> None:
    width = _blocks(matrix)[1]
    start, stop = block * width, min(block * width + width, matrix.shape[1])
    _pack(matrix[:, start:stop], packed)
    while True:
        first = add(counters, _TAKEN + _LINE * block, _TURN)
        if first >= len(x):
            return
        end = min(first + _TURN, len(x))
        for row in range(first, end, TILE_ROWS):
            for strip in range((stop - start) // LANES):
                tile(x, packed, out, row, start + strip * LANES, strip * len(matrix), 0, False)
        add(counters, _FINISHED, end - first)


@compiled(_IN, array(2), _OUT, COUNTERS, types.boolean, _OUT)
def _take_part(x: Array, matrix: Array, out: Array, counters: Array, wait: bool, packed: Array) -> None:
    blocks = _blocks(matrix)[0]
    while True:
        block = add(counters, _STARTED, 1)
        if block >= blocks:
            break
        _work_on(x, matrix, out, counters, packed, block)
    for block in range(blocks - 1, -1, -1):
        if len(x) - read(counters, _TAKEN + _LINE * block) >= _LEAST_JOINED:
            _work_on(x, matrix, out, counters, packed, block)
    if wait:
        wait_for(counters, _FINISHED, blocks * len(x))
