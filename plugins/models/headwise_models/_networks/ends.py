"""What lies between a network's last block and its head: pooling over tokens, and short chains of layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import Linear, Module
from headwise._internal.checks import one_of
from headwise._internal.passes import accepts_keyword
from headwise.backend import Array
from headwise.ops import ActivationOp, Op, Padding, Signals, Tape, Value, Walk, concat
from headwise_models._networks.blocks import BLANK, Part
from headwise_models._networks.network import Network, positions_of, without_none

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")  # sentence-transformers' names


class Chain(Part):
    """Its parts in order, each under its own name. A text names an activation. With no parts, it changes nothing."""

    def __init__(self, **parts: Module | str) -> None:
        super().__init__()
        self._names = tuple(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        """A part is given those of `options` that it takes."""
        for name in self._names:
            if isinstance(part := getattr(self, name), str):
                x = tape.apply(name, ActivationOp(part), x)
            else:
                x = tape.run(
                    name, part, x, **{key: value for key, value in options.items() if accepts_keyword(part, key)}
                )
        return x


def word_transform(width: int, activation: str, norm: Module, *, bias: bool = True) -> Chain:
    """`norm(f(dense(x)))`, which comes before the head of a masked language model."""
    return Chain(dense=Linear(width, width, bias, **BLANK), activation=activation, norm=norm)


class PoolOp(Op):
    """(N, L, width) -> (N, width): a sum over tokens, weighted by `shares` (N, L).

    With `largest`, each unit comes from whichever token with a share has the most of it.
    """

    linear = True

    def __init__(self, shares: NDArray[np.float64], largest: bool) -> None:
        self.shares, self._largest = shares, largest

    def forward(self, tape: Tape, x: Array) -> Array:
        backend, xp, wide = tape.backend, tape.backend.xp, tape.backend.widen(x)
        self._weights = backend.from_numpy(self.shares[:, :, None], backend.dtype_name(wide))
        if self._largest:
            winners = xp.argmax(xp.where(self._weights > 0, wide, -np.inf), axis=1, keepdims=True)
            places = backend.from_numpy(np.arange(x.shape[1])[:, None], "int64")
            self._weights = xp.astype(places == winners, wide.dtype)
        return backend.cast(xp.sum(xp.where(self._weights > 0, wide, 0.0) * self._weights, axis=1), x.dtype)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (walk.backend.cast(walk.backend.widen(grad)[:, None, :] * self._weights, grad.dtype),)


class Pool(Part):
    """(N, L, width) -> (N, width) for each of `modes`, side by side."""

    def __init__(self, *modes: str) -> None:
        super().__init__()
        self.modes = [one_of("the pooling", mode, POOLINGS) for mode in modes]

    def wire(self, tape: Tape, x: Value, *, padding_mask: Padding | None = None, pooled: Any = None) -> Value:
        """`pooled` is (N, L) on the host, and true for the tokens that count. By default all real ones do."""
        if pooled is None:
            pooled = np.ones(x.shape[:2], bool) if padding_mask is None else padding_mask.real
        count, so_far = pooled.sum(axis=1, keepdims=True), np.cumsum(pooled, axis=1)
        later = pooled * (positions_of(x, padding_mask) + 1.0)
        shares = {
            "cls": pooled & (so_far == 1),
            "max": pooled,
            "mean": pooled / count,
            "mean_sqrt_len_tokens": pooled / np.sqrt(count),
            "weightedmean": later / later.sum(axis=1, keepdims=True),
            "lasttoken": pooled & (so_far == count),
        }
        ops = [(mode, PoolOp(shares[mode].astype(np.float64), mode == "max")) for mode in self.modes]
        first, *rest = (tape.apply(mode, op, x, axes=("batch", "width")) for mode, op in ops)
        return concat(tape, 1, first, *rest) if rest else first


class Pooled(Network):
    """A network that gives (N, L, width), with `pool` and perhaps `head` in place of its own head.

    Its stages keep their names. A token whose id is in `passed_over` is not pooled, unless its row has no other.
    """

    def __init__(
        self, body: Network, pool: Module, head: Linear | None = None, passed_over: Sequence[int] = ()
    ) -> None:
        super().__init__()
        vars(body).pop("head", None)
        self.body, self.pool, self._passed_over = body, pool, passed_over
        self.embedding, self.layers, self.embedding_scale = body.embedding, body.layers, body.embedding_scale
        if head is not None:
            self.head = head

    def options(self, ids: NDArray[np.int64], real: NDArray[np.bool_]) -> dict[str, Any]:
        pooled = real & ~np.isin(ids, self._passed_over)
        pooled |= real & (np.cumsum(real, axis=1) == 1) & ~pooled.any(axis=1, keepdims=True)
        return self.body.options(ids, real) | {"pooled": pooled}

    def wire(self, tape: Tape, x: Value, *, padding_mask: Any = None, pooled: Any = None, **options: Any) -> Value:
        padded = without_none(padding_mask=Padding.of(tape.backend, padding_mask, *x.shape[:2]))
        x = tape.run("", self.body, x, **padded, **options)
        return tape.run("pool", self.pool, x, **padded, pooled=pooled)
