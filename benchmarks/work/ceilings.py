"""What the machine can do at best."""

from pathlib import Path
from typing import Any

from benchmarks.work import Work, normal

SIDE, STREAMED_ROWS = 3072, 1 << 17
# The amount of each kind of work, its unit, and the libraries that try it.
PROBES = {
    "matmul": (2 * SIDE**3, "GFLOP/s", ("numpy", "torch", "oneDNN", "headwise")),
    "bandwidth": (4 * STREAMED_ROWS * 1024, "GB/s", ("numpy", "torch", "headwise")),
}


def has_bfloat16_instructions() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def _linear(library: str, x: Any, weight: Any) -> Work:
    if library == "numpy":
        return lambda: (x @ weight.T).shape and None
    if library == "headwise":
        import headwise as hw

        backend = hw.get_backend("numpy")
        return lambda: backend.linear(x, weight, None).shape and None
    import torch

    x, weight = torch.from_numpy(x), torch.from_numpy(weight)
    if library == "oneDNN":
        x, weight = x.to_mkldnn(), weight.to_mkldnn()
    return lambda: torch.nn.functional.linear(x, weight).shape and None


def matmul(library: str) -> Work:
    return _linear(library, normal(SIDE, SIDE), normal(SIDE, SIDE))


def bandwidth(library: str) -> Work:
    """A matrix of 512 MB times a vector."""
    return _linear(library, normal(1024), normal(STREAMED_ROWS, 1024))
