"""The checks of arguments that headwise makes itself, and the tolerances that it holds backends to."""

from headwise._checks import (
    check_bools,
    divides,
    finite_number,
    float_dtype,
    has_shape,
    one_of,
    positive_number,
    whole_number,
)
from headwise._tolerances import FINITE_DIFFERENCE_TOLERANCE, Discrepancy, discrepancy, scale_of, tolerance

__all__ = [
    "FINITE_DIFFERENCE_TOLERANCE",
    "Discrepancy",
    "check_bools",
    "discrepancy",
    "divides",
    "finite_number",
    "float_dtype",
    "has_shape",
    "one_of",
    "positive_number",
    "scale_of",
    "tolerance",
    "whole_number",
]
