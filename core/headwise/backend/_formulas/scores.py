"""What the options of a call do to a tile of scores, for the dense formula and the tiled code alike."""

import math

import numpy as np

from headwise.backend._arrays import LEAST_EPSILON, ArrayLibrary
from headwise.backend._types import Array, AttentionCall


def cap_factor(backend: ArrayLibrary, x: Array, tanh: Array, modified: bool) -> Array:
    """What a signal takes on its way back through `tanh(x)`: the slope, or `tanh(x) / x` for the identity rule."""
    if not modified:
        return 1 - tanh * tanh
    return (backend.xp.abs(tanh) + LEAST_EPSILON) / (backend.xp.abs(x) + LEAST_EPSILON)


def dropout_factor(backend: ArrayLibrary, call: AttentionCall, rows: range, keys: range, dtype: object) -> Array | None:
    """What the weights are multiplied by, (N, H, rows, keys)."""
    if call.dropout is None:
        return None
    kept = call.dropout.tile(backend, call.q.shape[0], call.q.shape[1], rows, keys)
    return backend.cast(kept, dtype) / (1 - call.dropout.rate)


def relative_tile(backend: ArrayLibrary, call: AttentionCall, rows: range, keys: range) -> Array:
    """The relative bias of some scores, (N or 1, H, rows, keys)."""
    xp, index = backend.xp, _relative_index(backend, call, rows, keys)
    picked = xp.take(backend.widen(call.relative_bias), xp.reshape(index, (-1,)), axis=1)
    return xp.permute_dims(xp.reshape(picked, (-1, *index.shape)), (1, 0, 2, 3))


def relative_sums(
    backend: ArrayLibrary, call: AttentionCall, signal: Array, rows: range, keys: range
) -> tuple[slice, Array]:
    """The reverse of `relative_tile`: some columns of the bias, and their signal. `signal` is (N, H, rows, keys)."""
    xp, heads, height = backend.xp, signal.shape[1], len(rows)
    if call.positions is not None:  # the array API cannot scatter
        index = backend.to_numpy(_relative_index(backend, call, rows, keys)).ravel()
        size = call.q.shape[2] + call.k.shape[2] - 1
        sums = [np.bincount(index, head.ravel(), size) for head in backend.to_numpy(signal).swapaxes(0, 1)]
        return slice(None), backend.from_numpy(np.stack(sums), backend.dtype_name(signal))
    # Read back in rows that are one longer, each row moves one place to the left, and diagonals become columns.
    wide = xp.concat([xp.sum(signal, axis=0), backend.zeros((heads, height, height), signal.dtype)], axis=2)
    before, after = (backend.zeros((heads, size), signal.dtype) for size in (height - 1, 1))
    skewed = xp.reshape(xp.concat([before, xp.reshape(wide, (heads, -1)), after], axis=1), (heads, height, -1))
    first, count = keys.start - rows.stop + call.q.shape[2], height + len(keys) - 1
    return slice(first, first + count), xp.sum(skewed[..., :count], axis=1)


def times_operand(backend: ArrayLibrary, signal: Array | None, operand: Array) -> Array | None:
    """The relevance of a term of the scores, from its signal. A term of -inf has none."""
    return None if signal is None else signal * backend.xp.where(operand == -math.inf, 0.0, backend.widen(operand))


def _relative_index(backend: ArrayLibrary, call: AttentionCall, rows: range, keys: range) -> Array:
    """(N or 1, rows, keys): the column of `relative_bias` that each score reads."""
    key_count, shift = call.k.shape[2], call.k.shape[2] - call.q.shape[2]
    key, own = (
        backend.arange(start, stop)[None, :] if call.positions is None else call.positions[:, start:stop]
        for start, stop in ((keys.start, keys.stop), (rows.start + shift, rows.stop + shift))
    )
    return (key + (key_count - 1))[:, None, :] - own[:, :, None]
