"""The base of backends that use the shared fast algorithms."""

from headwise.backend._chunked_delta import ChunkedDeltaRule
from headwise.backend._tiled_attention import TiledAttention


class TiledBackend(TiledAttention, ChunkedDeltaRule):
    """A backend with tiled attention and the chunked delta rule.

    It needs mutable arrays, and `out=` on `xp.exp` and `xp.multiply`.

    Attributes:
        tile_rows: the most queries in a tile of attention.
        tile_scores: the size in scores that a tile aims for. Samples and heads are batched up to it.
    """
