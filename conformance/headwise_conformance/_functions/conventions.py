"""How each convention spells a call of attention. None stands for an option that is off, which is not passed."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headwise.backend import Array, AttentionCall, Backend, Visibility
from headwise_conformance._trial import UnsupportedError

Options = dict[str, Any]


class Convention(NamedTuple):
    """Attributes:
    options: the keywords of a call, given the backend and the names that the function takes.
    needs: for each dimension of the attention tables that may be off, the keywords of which any one covers it.
    tokens_first: whether arrays are (N, L, H, D).
    """

    options: Callable[[AttentionCall, Backend, Collection[str]], Options]
    needs: Mapping[str, tuple[str, ...]]
    tokens_first: bool = False


def visible(seen: Visibility, call: AttentionCall, backend: Backend) -> Array | None:
    """A boolean (N or 1, H or 1, Lq, Lk), or None if that would be all true."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    mask = seen.tile(backend, range(queries), range(keys), keys - queries)
    return None if mask is None else backend.copy(backend.xp.broadcast_to(mask, (*mask.shape[:2], queries, keys)))


def _scale(call: AttentionCall) -> float | None:
    return None if math.isclose(call.scale, call.q.shape[3] ** -0.5) else call.scale


def _sides(seen: Visibility, open_side: int | None) -> tuple[int | None, int | None] | None:
    if seen.window is None and seen.ahead is None:
        return None
    return open_side if seen.window is None else seen.window - 1, open_side if seen.reach is None else seen.reach


def _refuse(**features: object) -> None:
    if names := [
        name.replace("_", " ") for name, value in features.items() if value is not None and value is not False
    ]:
        raise UnsupportedError(f"the convention cannot express: {', '.join(names)}")


def _headwise(call: AttentionCall, backend: Backend, names: Collection[str]) -> Options:
    _refuse(pads_between_relative_positions=call.positions)
    seen, relative, xp = call.visibility, call.relative_bias, backend.xp
    if relative is not None:  # from the distances 1 - Lk ... Lq - 1 to as many on either side
        short = call.k.shape[2] - call.q.shape[2]
        filler = backend.zeros((relative.shape[0], abs(short)), relative.dtype)
        relative = xp.concat([relative, filler] if short > 0 else [filler, relative], axis=1)
    return {
        "causal": seen.causal or None,
        "window": seen.window if seen.causal else _sides(seen, None),
        "mask": visible(replace(seen, causal=False, window=None, ahead=None), call, backend),
        "bias": call.bias,
        "scale": _scale(call),
        "softcap": call.softcap,
        "sinks": call.sinks,
        "relative_bias": relative,
        "dropout": call.dropout and call.dropout.rate,
        "seed": call.dropout and call.dropout.seed,
    }


def _sdpa(call: AttentionCall, backend: Backend, names: Collection[str]) -> Options:
    """`is_causal` lines the first query up with the first key, and never comes with a mask."""
    _refuse(softcap=call.softcap, sinks=call.sinks, relative_bias=call.relative_bias, seeded_dropout=call.dropout)
    mask, is_causal = visible(call.visibility, call, backend), False
    if mask is not None and call.bias is None and "is_causal" in names:
        is_causal = bool((backend.to_numpy(mask) == np.tri(mask.shape[2], mask.shape[3])).all())
    if call.bias is not None:
        mask = call.bias if mask is None else backend.xp.where(mask, call.bias, -math.inf)
    return {
        "attn_mask": None if is_causal else mask,
        "is_causal": is_causal or None,
        "scale": _scale(call),
        "enable_gqa": call.q.shape[1] != call.k.shape[1] or None,
    }


def _flash(call: AttentionCall, backend: Backend, names: Collection[str]) -> Options:
    seen, slopes, (queries, keys) = call.visibility, None, (call.q.shape[2], call.k.shape[2])
    _refuse(sinks=call.sinks, relative_bias=call.relative_bias, seeded_dropout=call.dropout)
    _refuse(masks_and_pads=not seen.is_banded, values_of_another_width=call.v.shape[3] != call.q.shape[3])
    if call.bias is not None:
        distances = abs(np.arange(keys - queries, keys)[:, None] - np.arange(keys))
        bias = np.broadcast_to(backend.to_numpy(call.bias), (*call.q.shape[:3], keys))
        found = -bias[0, :, -1, max(keys - 2, 0)].astype(np.float32)
        with np.errstate(invalid="ignore"):
            _refuse(a_bias_that_is_not_exactly_ALiBi=not (bias == -found[:, None, None] * distances).all())
        slopes = backend.from_numpy(found)
    return {
        "softmax_scale": _scale(call),
        "causal": seen.causal or None,
        "window_size": _sides(seen, -1),
        "softcap": call.softcap,
        "alibi_slopes": slopes,
    }


_SAME_NAME = {name: (name,) for name in ("causal", "window", "mask", "bias", "scale", "softcap", "sinks", "dropout")}
_NEVER: dict[str, tuple[str, ...]] = dict.fromkeys(("softcap", "sinks", "relative_bias", "dropout"), ())

CONVENTIONS = {
    "headwise": Convention(
        _headwise, {**_SAME_NAME, "relative_bias": ("relative_bias",), "pads": ("mask",), "ahead": ("window",)}
    ),
    "sdpa": Convention(
        _sdpa,
        {
            **_NEVER,
            **dict.fromkeys(("window", "pads", "mask", "bias", "ahead"), ("attn_mask",)),
            "causal": ("is_causal", "attn_mask"),
            "scale": ("scale",),
            "group": ("enable_gqa",),
        },
    ),
    "flash": Convention(
        _flash,
        {
            **_NEVER,
            **dict.fromkeys(("pads", "mask", "bias", "value_width"), ()),
            **dict.fromkeys(("window", "ahead"), ("window_size",)),
            "causal": ("causal",),
            "scale": ("softmax_scale",),
            "softcap": ("softcap",),
        },
        tokens_first=True,
    ),
}
