"""All three passes of one layer of width 512, with 8 heads of 64."""

import ctypes
import os
from typing import Any

from benchmarks.work import Work, normal

LAYERS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "MultiHeadAttention": ((512, 8), {"causal": True}),
    "MLA": ((512, 128, 8), {"causal": True}),
    "EGMLA": ((512, 128, 2, 4), {"causal": True}),
    "ShiftedWindowAttention": ((512, 8, 64, 32), {"mask_wrapped": True}),
    "GatedDeltaNet": ((512, 64, 64), {"num_heads": 8}),
}


def three_passes(device: str, name: str, batch: int, length: int) -> Work:
    # Otherwise torch faults in every array above 32 MB in small pages, which is a step in cost and not a growth.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import headwise as hw
    from headwise_numpy import _buffers

    sizes, options = LAYERS[name]
    layer = getattr(hw, name)(*sizes, **options, seed=0, device=device)

    def passes(x: Any) -> None:
        y = layer(x)
        layer.backward(y)
        layer.propagate_relevance(y)

    passes(hw.asarray(normal(1, 384, 512), device=device))  # it loads the compiled kernels
    # What that left behind would be freed or reused, and hide a fifth of the memory of a short call.
    passes(hw.asarray(normal(1, 64, 512), device=device))
    _buffers._idle.clear()
    ctypes.CDLL(None).malloc_trim(0)
    x = hw.asarray(normal(batch, length, 512), device=device)
    return lambda: passes(x)


def cache_copies(steps: int) -> int:
    """How often a cache moves to a larger buffer in so many one-token calls."""
    import headwise as hw

    class Counting(hw.backend.ReferenceBackend):
        moves = 0

        def write_rows(self, buffer: Any, start: int, rows: Any) -> Any:
            self.moves += start == 0
            return super().write_rows(buffer, start, rows)

    backend = Counting()
    layer = hw.MultiHeadAttention(4, 1, causal=True, use_cache=True, device=backend)
    for _ in range(steps):
        layer(normal(1, 1, 4))
    return backend.moves // 2 - 1  # keys and values move together, and the first write moves nothing
