"""What the machine can do at best."""

from typing import Any

from benchmarks.work import Work, normal

SIDE, STREAMED_ROWS = 3072, 1 << 17
AMOUNTS = {"matrix_product": (2 * SIDE**3, "GFLOP/s"), "bandwidth": (4 * STREAMED_ROWS * 1024, "GB/s")}


def _product(library: str, a: Any, b: Any) -> Work:
    if library == "torch":
        import torch

        a, b = torch.from_numpy(a), torch.from_numpy(b)
    return lambda: (a @ b).shape and None


def matrix_product(library: str) -> Work:
    return _product(library, normal(SIDE, SIDE), normal(SIDE, SIDE))


def bandwidth(library: str) -> Work:
    """A matrix of 512 MB times a vector."""
    return _product(library, normal(STREAMED_ROWS, 1024), normal(1024))
