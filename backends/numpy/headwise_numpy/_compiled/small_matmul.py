"""The matmul inside attention and the delta rule. It packs nothing, so small blocks run at full speed."""

from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import LANES, array, compiled, full, helper, load, multiply_add, spread, store

TILE_ROWS = 6


@helper
def tile(a: Array, b: Array, out: Array, r0: int, at: int, b_row: int, b_at: int, add: bool) -> None:
    """Set TILE_ROWS x LANES of `out` from (r0, at), or add to them: rows of `a` times `b` from (b_row, b_at)."""
    last = len(a) - 1  # past the end, the last row is worked out again, and stored again with the same value
    r1, r2, r3, r4, r5 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last), min(r0 + 4, last), min(r0 + 5, last)
    s0 = s1 = s2 = s3 = s4 = s5 = full(0)
    for k in range(a.shape[1]):
        row = load(b, b_row + k, b_at)
        s0, s1 = multiply_add(spread(a, r0, k), row, s0), multiply_add(spread(a, r1, k), row, s1)
        s2, s3 = multiply_add(spread(a, r2, k), row, s2), multiply_add(spread(a, r3, k), row, s3)
        s4, s5 = multiply_add(spread(a, r4, k), row, s4), multiply_add(spread(a, r5, k), row, s5)
    if add:
        s0, s1, s2 = s0 + load(out, r0, at), s1 + load(out, r1, at), s2 + load(out, r2, at)
        s3, s4, s5 = s3 + load(out, r3, at), s4 + load(out, r4, at), s5 + load(out, r5, at)
    store(out, r0, at, s0)
    store(out, r1, at, s1)
    store(out, r2, at, s2)
    store(out, r3, at, s3)
    store(out, r4, at, s4)
    store(out, r5, at, s5)


@compiled(array(2), array(2), array(2, "C", written=True), types.boolean)
def matmul(a: Array, b: Array, out: Array, add: bool) -> None:
    """Set the first rows of `out` to `a b`, or add it. The rows of `b` are contiguous, and a multiple of LANES long."""
    for row in range(0, len(a), TILE_ROWS):
        for at in range(0, b.shape[1], LANES):
            tile(a, b, out, row, at, 0, at, add)
