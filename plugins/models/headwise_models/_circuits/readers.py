"""One head's query, key or value, made from a copy of the stream that is its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import MLA, Linear, ModuleList, MultiHeadAttention
from headwise.ops import LinearOp, Tape, Value, concat, narrow, split_heads
from headwise_models._circuits.steps import GATE

SIDES = "qkv"


def why_no_readers(layer: Any) -> str | None:
    """What keeps the heads of an attention layer from reading apart, if anything does."""
    if getattr(type(layer), "wire", None) not in (MultiHeadAttention.wire, MLA.wire):
        return f"a {type(layer).__name__} does not say how one head makes its query, key and value"
    if getattr(layer, "q_norm", None) is not None and getattr(layer, "qk_norm_axis", "head") != "head":
        return "its queries and keys are normalised across the heads"
    return None


def operands(tape: Tape, layer: Any, side: int, head: int, x: Value, positions: NDArray[np.int64]) -> dict[int, Value]:
    """From normed tokens (N, S, width), each (N, 1, S, D) by its place among the layer's operands.

    `side` indexes `SIDES`. An output gate is read along with the query.
    """

    def through(value: Value, *names: str) -> Value:
        for name in names:
            if (module := getattr(layer, name)) is not None:
                options: dict[str, Any] = {"positions": positions} if name == "rope" else {}
                value = tape.run(name, module, value, **options)
        return value

    def own(projection: Linear | ModuleList[Linear], value: Value, heads: int = layer.num_heads) -> Value:
        pieces = [projection] if isinstance(projection, Linear) else list(projection)
        piece, index = divmod(head * heads // layer.num_heads, heads // len(pieces))
        linear, width = pieces[piece], pieces[piece].out_features * len(pieces) // heads
        span = slice(index * width, (index + 1) * width)
        rows = [p and Value(p.stored_for(tape.backend)[span, ...]) for p in (linear.weight, linear.bias)]
        return split_heads(tape, tape.apply(None, LinearOp(), value, *rows), 1)

    if isinstance(layer, MultiHeadAttention):
        if side == 0:
            gate = {} if layer.gate_proj is None else {GATE: own(layer.gate_proj, x)}
            return {0: through(own(layer.q_proj, x), "q_norm", "rope"), **gate}
        found = own(layer.k_proj if side == 1 else layer.v_proj, x, layer.num_kv_heads)
        return {side: through(found, "k_norm", "rope") if side == 1 else found}
    if side == 0:
        found = own(layer.q_proj, through(x, "q_down_proj", "q_norm"))
    else:
        found = own(layer.k_up_proj if side == 1 else layer.v_up_proj, through(x, "kv_down_proj", "kv_norm"))
    if side == 2 or layer.rope is None:
        return {side: found}
    plain = narrow(tape, found, 3, 0, layer.head_dim)
    rotary = (
        split_heads(tape, through(x, "k_rope_proj"), 1)
        if side
        else narrow(tape, found, 3, layer.head_dim, found.shape[3])
    )
    return {side: concat(tape, 3, plain, through(rotary, "rope"))}
