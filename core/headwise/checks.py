"""The checks of arguments that headwise makes itself, and the tolerances that it holds backends to."""

from headwise._checks import (
    divides,
    finite_number,
    float_dtype,
    has_shape,
    one_of,
    positive_number,
    switches,
    whole_number,
)
from headwise._tolerances import FINITE_DIFFERENCE_TOLERANCE, Discrepancy, discrepancy, scale_of, tolerance

__all__ = [
    "FINITE_DIFFERENCE_TOLERANCE",
    "Discrepancy",
    "discrepancy",
    "divides",
    "finite_number",
    "float_dtype",
    "has_shape",
    "one_of",
    "positive_number",
    "scale_of",
    "switches",
    "tolerance",
    "whole_number",
]
