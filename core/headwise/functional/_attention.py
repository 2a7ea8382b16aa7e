"""Scaled dot-product attention."""

from headwise._checks import broadcasts_to, causal_window, finite_number, has_shape, score_mask, switches
from headwise._devices import Device
from headwise._errors import ShapeError
from headwise._ops.attention import AttentionOp
from headwise._ops.layout import reshape
from headwise._tape import Value
from headwise.backend import Array, Visibility
from headwise.functional._vjp import Call


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    device: Device = None,
) -> Array:
    """`softmax(scale * q k^T + bias) v`, (N, H, Lq, Dv). A query that sees no key gives zeros.

    Args:
        q: (N, H, Lq, D).
        k: (N, Hkv, Lk, D). Query head h reads head `h // (H / Hkv)`.
        v: (N, Hkv, Lk, Dv).
        causal: hide later keys. The last query is aligned with the last key.
        window: how many keys a query sees, its own included. It needs `causal`.
        mask: boolean, true for visible. It broadcasts to the scores, (N, H, Lq, Lk).
        bias: added to the scaled scores, to which it broadcasts.
        scale: by default `1 / sqrt(D)`.
        device: by default, where `q` is.
    """
    switches(causal=causal)
    call = Call(device, "q", q)
    tape, (queries, keys, values) = call.tape, attention_operands(call, q, k, v)
    scores = (*queries.shape[:3], keys.shape[2])
    if mask is not None:
        mask = score_mask(mask, tape.backend, scores)
    added = None
    if bias is not None:
        added = call.array("bias", bias)
        added = reshape(tape, added, *broadcasts_to("bias", added.shape, scores))
    factor = queries.shape[3] ** -0.5 if scale is None else finite_number("scale", scale)
    op = AttentionOp(factor, Visibility(bool(causal), causal_window(window, causal), mask))
    out = tape.apply("", op, queries, keys, values, added)
    if tape.recording and (mask is not None or (causal and scores[2] > scores[3])):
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
