"""What the bundled backends and the conformance suite share with core's attention kernels."""

from headwise.backend._arrays import LEAST_EPSILON
from headwise.backend._coverage import kernels_for

__all__ = ["LEAST_EPSILON", "kernels_for"]
