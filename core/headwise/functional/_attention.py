"""Scaled dot-product attention."""

from dataclasses import replace

from headwise._checks import (
    Window,
    attention_window,
    broadcasts_to,
    check_bools,
    dropout_rate,
    dropout_seed,
    finite_number,
    has_shape,
    positive_number,
    score_mask,
    window_band,
)
from headwise._devices import Device
from headwise._errors import ShapeError
from headwise._ops.attention import AttentionOp
from headwise._ops.layout import reshape
from headwise._value import Value
from headwise.backend import Array, Dropout
from headwise.functional._vjp import Call


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    relative_bias: Array | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    device: Device = None,
) -> Array:
    """`softmax(scale * q k^T + bias) v`, (N, H, Lq, Dv). A query that sees no key gives zeros.

    Args:
        q: (N, H, Lq, D).
        k: (N, Hkv, Lk, D). Query head h reads head `h // (H / Hkv)`.
        v: (N, Hkv, Lk, Dv).
        causal: hide later keys. The last query is aligned with the last key.
        window: how many keys a query sees, its own included, which needs `causal`. Or a pair `(left, right)`: the
            query at p sees the keys from `p - left` to `p + right`, and None leaves a side open.
        mask: boolean, true for visible. It broadcasts to the scores, (N, H, Lq, Lk).
        bias: added to the scaled scores, to which it broadcasts.
        scale: by default `1 / sqrt(D)`.
        softcap: c, for which a scaled score s becomes `c * tanh(s / c)`, before any bias or mask.
        sinks: (H,). One more score in each softmax, which has no value.
        relative_bias: (H, 2R + 1). Column `R + d` is added for the key at `p + d`, with d clipped to R either way.
        dropout: the share of weights to drop. The rest are divided by `1 - dropout`.
        seed: fixes which weights are dropped, on every backend. By default each call draws one.
        device: by default, where `q` is.
    """
    check_bools(causal=causal)
    call = Call(device, "q", q)
    tape, (queries, keys, values) = call.tape, attention_operands(call, q, k, v)
    scores = (*queries.shape[:3], keys.shape[2])
    if mask is not None:
        mask = score_mask(mask, tape.backend, scores)
    added = None
    if bias is not None:
        added = call.array("bias", bias)
        added = reshape(tape, added, *broadcasts_to("bias", added.shape, scores))
    per_head = [
        None if a is None else call.array(n, a) for n, a in (("sinks", sinks), ("relative_bias", relative_bias))
    ]
    if per_head[0] is not None:
        has_shape("sinks", per_head[0].shape, scores[1])
    factor = queries.shape[3] ** -0.5 if scale is None else finite_number("scale", scale)
    cap = None if softcap is None else positive_number("softcap", softcap)
    visibility, rate = replace(window_band(attention_window(window, causal), causal), mask=mask), dropout_rate(dropout)
    seed = dropout_seed(seed, tape.backend) if rate or seed is not None else 0
    op = AttentionOp(factor, visibility, softcap=cap, dropout=Dropout(rate, seed) if rate else None)
    out = tape.apply("", op, queries, keys, values, added, *per_head)
    if tape.recording and (mask is not None or (visibility.reach is not None and scores[2] > scores[3])):
        op._clear_blind_queries()
    return call.finish(out)


def attention_operands(call: Call, q: Array, k: Array, v: Array) -> tuple[Value, Value, Value]:
    queries, keys, values = call.array("q", q), call.array("k", k), call.array("v", v)
    has_shape("q", queries.shape, "N", "H", "Lq", "D")
    batch, heads, _, width = queries.shape
    has_shape("k", keys.shape, batch, "Hkv", "Lk", width)
    has_shape("v", values.shape, *keys.shape[:3], "Dv")
    if heads % keys.shape[1]:
        raise ShapeError(f"q's {heads} heads must be a multiple of k's {keys.shape[1]} heads")
    return queries, keys, values
