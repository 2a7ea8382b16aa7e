"""How far a backend may be from float64, and how that is measured. The conformance suite and the diff share both."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSES = ("forward", "backward", "relevance")

TOLERANCES = {
    "float64": {"forward": 1e-11, "backward": 1e-10, "relevance": 1e-8},
    "float32": {"forward": 2e-5, "backward": 5e-5, "relevance": 2e-4},
    "float16": {"forward": 5e-3, "backward": 1e-2, "relevance": 2e-2},
    "bfloat16": {"forward": 4e-2, "backward": 8e-2, "relevance": 1.6e-1},
}
"""The largest scale-relative error, by dtype and pass."""

FINITE_DIFFERENCE_TOLERANCE = 1e-7
"""Central differences in float64 are no better than this, so a comparison with them is never held to less."""


class Discrepancy(NamedTuple):
    """The worst element of a comparison. `error` is infinite where NaN or infinity is on one side only."""

    error: float
    at: tuple[int, ...]
    found: float
    expected: float


def tolerance(pass_name: str, *dtypes: str) -> float:
    """The tolerance of one of `PASSES`, in the least precise of `dtypes`."""
    return max(TOLERANCES[dtype][pass_name] for dtype in dtypes)


def scale_of(array: NDArray[Any]) -> float:
    """The largest finite magnitude."""
    if array.size and math.isfinite(largest := max(float(array.max()), -float(array.min()))):
        return abs(largest)
    return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))


def discrepancy(found: NDArray[Any], expected: NDArray[Any], least_scale: float = 0.0) -> Discrepancy:
    """`max |found - expected| / scale`, for two host arrays of one shape.

    The scale is the largest finite magnitude in `expected`, or `least_scale` if that is more, or 1 if both are 0.
    NaN and each infinity must be in the same places on both sides.
    """
    found, expected = np.asarray(found), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        raise ValueError(f"cannot compare shape {found.shape} with {expected.shape}")
    if not found.size:
        return Discrepancy(0.0, (), 0.0, 0.0)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.subtract(found, expected, out=np.empty(found.shape), dtype=np.float64)
    worst = np.argmax(np.abs(gap, out=gap))  # a NaN, if there is one
    if not math.isfinite(gap.flat[worst]):
        alike = (found == expected) | (np.isnan(found) & np.isnan(expected))
        gap = np.where(alike, 0.0, np.where(np.isnan(gap), math.inf, gap))
        worst = np.argmax(gap)
    at = tuple(int(index) for index in np.unravel_index(worst, gap.shape))
    scale = max(scale_of(expected), least_scale) or 1.0
    return Discrepancy(float(gap[at]) / scale, at, float(found[at]), float(expected[at]))
