"""Attention within shifted windows."""

from headwise._checks import check_bools, finite_number, has_shape, whole_number
from headwise._devices import Device
from headwise._modules.padding import Padding
from headwise._modules.windows import Partition, Window
from headwise._ops.attention import AttentionOp
from headwise._ops.layout import keep_where, permute
from headwise._value import Value
from headwise.backend import Array
from headwise.functional._attention import attention_operands
from headwise.functional._vjp import Call


def windowed_attention(
    q: Array,
    k: Array,
    v: Array,
    window_size: int,
    shift: int = 0,
    *,
    mask_wrapped: bool = False,
    pad: bool = False,
    padding_mask: Array | None = None,
    scale: float | None = None,
    device: Device = None,
) -> Array:
    """Roll the rows by `-shift`, attend within consecutive windows, and roll back. Returns (N, H, L, Dv).

    Args:
        q: (N, H, L, D).
        k: (N, Hkv, L, D). Query head h reads head `h // (H / Hkv)`.
        v: (N, Hkv, L, Dv).
        shift: from 0 to `window_size - 1`.
        mask_wrapped: keep the two ends of the sequence apart in the window at the seam.
        pad: allow a length that is no multiple of the window. The end is filled up before the roll, with hidden keys.
        padding_mask: boolean (N, L), true for real tokens. Pads keep their places, are hidden as keys, and give zeros.
        scale: by default `1 / sqrt(D)`.
        device: by default, where `q` is.
    """
    window = Window.of(whole_number("window_size", window_size), shift)
    check_bools(mask_wrapped=mask_wrapped, pad=pad)
    call = Call(device, "q", q)
    tape, (queries, keys, values) = call.tape, attention_operands(call, q, k, v)
    batch, _, length, width = queries.shape
    has_shape("k", keys.shape, batch, "Hkv", length, width)
    partition = Partition(window, batch, (length,), pad)
    padding = Padding.of(tape.backend, padding_mask, batch, length)
    kept = None if padding is None else padding.kept[..., None]
    factor = width**-0.5 if scale is None else finite_number("scale", scale)

    def swap(x: Value) -> Value:  # heads with tokens
        return permute(tape, x, 0, 2, 1, 3)

    operands = [swap(partition.split(tape, keep_where(tape, swap(x), kept))) for x in (queries, keys, values)]
    op = AttentionOp(factor, partition.visibility(tape.backend, padding, mask_wrapped))
    context = tape.apply("", op, *operands, None)
    return call.finish(swap(keep_where(tape, partition.join(tape, swap(context)), kept)))
