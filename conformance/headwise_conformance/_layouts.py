"""The strides with which an array can reach a backend. Memory that lies outside a view holds NaN."""

from collections.abc import Sequence

import numpy as np

from headwise.backend import Array
from headwise_conformance._trial import Host, Side

OF_MODELS = ("packed", "split", "cached", "fused", "transposed")
"""Contiguous; heads split off a projection; a cache's live rows; a slice of a fused projection; a matrix transposed."""

UNUSUAL = ("stepped", "transposed", "batch_last", "inset", "broadcast")
UNALIGNED = ("inset", "shifted", "pitched")


def laid_out(side: Side, host: Host, dtype: str, layout: str) -> Array:
    """`host` on the backend. For "broadcast", it must have come from `repeated`."""
    xp, last = side.backend.xp, host.ndim - 1

    def permuted(source: int, destination: int) -> Array:
        order = np.insert(np.delete(range(host.ndim), source), destination, source)
        return xp.permute_dims(side.put(host.transpose(order), dtype), tuple(np.argsort(order).tolist()))

    def padded(*widths: tuple[int, int]) -> Array:
        """The widths are those of the last axes."""
        every: Sequence[tuple[int, int]] = [(0, 0)] * (host.ndim - len(widths)) + list(widths)
        live = tuple(slice(before, before + size) for (before, _), size in zip(every, host.shape, strict=True))
        return side.put(np.pad(host, every, constant_values=np.nan if host.dtype.kind == "f" else 1), dtype)[live]

    match layout:
        case "split" if last:
            return permuted(min(1, last - 1), min(2, last))
        case "transposed" if last:
            return permuted(last - 1, last)
        case "cached" if last:
            return padded((0, 3), (0, 0))
        case "fused" if last:
            return padded((8, 8))
        case "batch_last":  # a matmul may keep that order, and then a reshape of its result is a copy
            return permuted(0, last)
        case "stepped":
            return laid_out(side, host[..., None], dtype, "fused")[..., 0]
        case "inset":  # the middle of a larger array, at an unaligned address
            return padded(*[(1, 1)] * host.ndim)
        case "shifted":  # contiguous, but one element past an aligned address
            return xp.reshape(laid_out(side, host.ravel(), dtype, "inset"), host.shape)
        case "pitched":  # the first row is aligned, and later ones are not
            return padded((0, 1 + host.shape[-1] % 2))
        case "broadcast" if host.ndim > 2:
            return xp.broadcast_to(side.put(host[:1], dtype), host.shape)
    return side.put(host, dtype)


def repeated(host: Host) -> Host:
    """Samples of activations become copies of the first. Parameters, which have fewer axes, stay as they are."""
    return np.broadcast_to(host[:1], host.shape) if host.ndim > 2 else host
