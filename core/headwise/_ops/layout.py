"""Operations that only move, drop or zero elements. Every kind of signal goes back the way that its element came."""

import math
from collections.abc import Sequence

from headwise._errors import ShapeError
from headwise._op import Op, Signals, Walk
from headwise._stages import Axes
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array

_SWAP = (0, 2, 1, 3)  # heads and tokens


class LayoutOp(Op):
    """An op that only moves elements, so that `gradient` carries every kind of signal."""

    linear = _only_moves = True

    def relevance(self, walk: Walk, *signals: Array) -> Signals:
        return self.gradient(walk, *signals)


class _Reshape(LayoutOp):
    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def forward(self, tape: Tape, x: Array) -> Array:
        self.before = tuple(x.shape)
        return tape.backend.xp.reshape(x, self.shape)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.reshape(grad, self.before),)

    def _axes(self, axes: Axes) -> Axes:
        return ()


class _Permute(LayoutOp):
    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = tuple(axes)

    def forward(self, tape: Tape, x: Array) -> Array:
        return tape.backend.xp.permute_dims(x, self.axes)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.permute_dims(grad, tuple(map(self.axes.index, range(len(self.axes))))),)

    def _axes(self, axes: Axes) -> Axes:
        return tuple(axes[axis] for axis in self.axes)


class _SplitHeads(LayoutOp):
    def __init__(self, heads: int) -> None:
        self.heads = heads

    def forward(self, tape: Tape, x: Array) -> Array:
        xp, self.before = tape.backend.xp, tuple(x.shape)
        return xp.permute_dims(xp.reshape(x, (*self.before[:2], self.heads, -1)), _SWAP)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.reshape(walk.backend.xp.permute_dims(grad, _SWAP), self.before),)


class _MergeHeads(LayoutOp):
    def forward(self, tape: Tape, x: Array) -> Array:
        xp, (batch, heads, length, width) = tape.backend.xp, x.shape
        self.split = (batch, length, heads, width)
        return xp.reshape(xp.permute_dims(x, _SWAP), (batch, length, -1))

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.permute_dims(walk.backend.xp.reshape(grad, self.split), _SWAP),)


class _Narrow(LayoutOp):
    def __init__(self, axis: int, start: int, stop: int) -> None:
        self.axis, self.start, self.stop = axis, start, stop

    def forward(self, tape: Tape, x: Array) -> Array:
        self.size = x.shape[self.axis]
        return _along(x, self.axis, self.start, self.stop)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        before, after = (
            walk.backend.zeros((*grad.shape[: self.axis], size, *grad.shape[self.axis + 1 :]), grad.dtype)
            for size in (self.start, self.size - self.stop)
        )
        return (walk.backend.xp.concat([before, grad, after], axis=self.axis),)


class _Concat(LayoutOp):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, tape: Tape, *parts: Array) -> Array:
        self.sizes = [part.shape[self.axis] for part in parts]
        return tape.backend.xp.concat(list(parts), axis=self.axis)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        starts = [sum(self.sizes[:index]) for index in range(len(self.sizes))]
        return tuple(_along(grad, self.axis, a, a + size) for a, size in zip(starts, self.sizes, strict=True))


class _Broadcast(LayoutOp):
    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def forward(self, tape: Tape, x: Array) -> Array:
        self.before = tuple(x.shape)
        return tape.backend.xp.broadcast_to(x, self.shape)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.sum_to(grad, self.before),)


class _KeepWhere(LayoutOp):
    def __init__(self, kept: Array) -> None:
        self.kept = kept

    def forward(self, tape: Tape, x: Array) -> Array:
        return tape.backend.xp.where(self.kept, x, 0.0)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.xp.where(self.kept, grad, 0.0),)


def _along(x: Array, axis: int, start: int, stop: int) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop), ...)]


def reshape(tape: Tape, x: Value, *shape: int, axes: Axes = ()) -> Value:
    """`axes` names the new axes, for the stages that follow."""
    return tape.apply(None, _Reshape(shape), x, axes=axes)


def permute(tape: Tape, x: Value, *axes: int) -> Value:
    return tape.apply(None, _Permute([axis % len(axes) for axis in axes]), x)


def narrow(tape: Tape, x: Value, axis: int, start: int, stop: int) -> Value:
    """Elements `start` to `stop - 1` along `axis`."""
    axis %= x.data.ndim
    if not 0 <= start <= stop <= x.shape[axis]:
        raise ShapeError(f"start and stop must lie from 0 to {x.shape[axis]}, in order; got {start} and {stop}")
    return x if stop - start == x.shape[axis] else tape.apply(None, _Narrow(axis, start, stop), x)


def concat(tape: Tape, axis: int, *parts: Value) -> Value:
    return tape.apply(None, _Concat(axis % parts[0].data.ndim), *parts)


def broadcast(tape: Tape, x: Value, *shape: int) -> Value:
    return tape.apply(None, _Broadcast(shape), x)


def keep_where(tape: Tape, x: Value, kept: Array | None) -> Value:
    """`x` where `kept`, and zero elsewhere, whatever `x` held there. None keeps it all."""
    return x if kept is None else tape.apply(None, _KeepWhere(kept), x)


def last_tokens(tape: Tape, x: Value, count: int | None) -> Value:
    """The last `count` tokens of (N, L, ...), or all of them for None."""
    return x if count is None else narrow(tape, x, 1, x.shape[1] - count, x.shape[1])


def split_heads(tape: Tape, x: Value, heads: int) -> Value:
    """(N, L, H * D) -> (N, H, L, D)."""
    if len(x.shape) < 3 or math.prod(x.shape[2:]) % heads:
        raise ShapeError(f"{heads} heads need an input of shape (N, L, {heads} * D), got {x.shape}")
    (batch, length), (rows, tokens) = x.shape[:2], x._stage.axes[:2] or ("", "")
    axes = (rows, "heads", tokens, "width") if rows else ()
    if length == 1:  # moving an axis of one moves nothing
        return reshape(tape, x, batch, heads, 1, -1, axes=axes)
    return tape.apply(None, _SplitHeads(heads), x, axes=axes)


def merge_heads(tape: Tape, x: Value) -> Value:
    """(N, H, L, D) -> (N, L, H * D)."""
    (batch, _, length, _), axes = x.shape, x._stage.axes[:1] + x._stage.axes[2:]
    return tape.apply(None, _Reshape((batch, 1, -1)) if length == 1 else _MergeHeads(), x, axes=axes)
