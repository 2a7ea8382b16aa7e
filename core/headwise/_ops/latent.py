"""Attention in latent space. These ops run only against a cache, so they have no reverse rules.

With `K_h = c Wk_h^T` and `V_h = c Wv_h^T`, a head's scores are `(q_h Wk_h) c^T` and its context is `(A_h c) Wv_h^T`.
"""

from headwise._op import Op
from headwise._ops.attention import AttentionOp
from headwise._tape import Tape
from headwise.backend import Array, AttentionCall, Visibility


class HeadProjectionOp(Op):
    """Multiplies each head of (N, H, L, *) by its own rows `W_h` of the up-projection, or by their transpose.

    The weight comes in pieces of equally many heads, each (heads * D, d_latent).
    """

    def __init__(self, *, transposed: bool) -> None:
        self.transposed = transposed

    def forward(self, tape: Tape, x: Array, *pieces: Array) -> Array:
        backend, xp = tape.backend, tape.backend.xp
        batch, heads, length, width = x.shape
        # Samples become rows, because a product that broadcasts over them may repeat the weight for each.
        rows = xp.reshape(xp.permute_dims(backend.widen(x), (1, 0, 2, 3)), (len(pieces), -1, batch * length, width))
        weights = (xp.reshape(backend.widen(piece), (rows.shape[1], -1, piece.shape[1])) for piece in pieces)
        y = xp.concat([rows[index, ...] @ (w.mT if self.transposed else w) for index, w in enumerate(weights)])
        return backend.cast(xp.permute_dims(xp.reshape(y, (heads, batch, length, -1)), (1, 0, 2, 3)), x.dtype)


class SharedKeyAttentionOp(AttentionOp):
    """Causal attention on one key/value head. A step's heads go in as rows, so that any kernel reads the keys once."""

    def forward(self, tape: Tape, q: Array, k: Array, v: Array, bias: Array | None) -> Array:  # type: ignore[override]
        batch, heads, query_count, _ = q.shape
        if query_count > 1:
            return super().forward(tape, q, k, v, bias)
        xp, seen = tape.backend.xp, self.visibility
        self.backend, self.call = tape.backend, AttentionCall(q, k, v, self.scale, seen)
        by_row = Visibility(  # the last query sees every key, so `causal` has nothing to hide
            mask=None if seen.mask is None else xp.permute_dims(seen.mask, (0, 2, 1, 3)),
            key_mask=seen.key_mask,
            first_key=None if seen.first_key is None else xp.broadcast_to(seen.first_key, (batch, heads)),
        )
        rows = AttentionOp(self.scale, by_row).forward(tape, xp.permute_dims(q, (0, 2, 1, 3)), k, v, None)
        return xp.permute_dims(rows, (0, 2, 1, 3))
