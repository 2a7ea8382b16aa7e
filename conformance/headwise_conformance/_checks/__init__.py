"""Checks that suit any module, function or kernel. Each call adds cases to the suite."""

from headwise_conformance._checks.contract import contract, deterministic, shapes, strided, unmodified
from headwise_conformance._checks.sequences import caching, padding, pads_hidden
from headwise_conformance._checks.values import against_oracle, against_reference, conserves, finite_differences

__all__ = [
    "against_oracle",
    "against_reference",
    "caching",
    "conserves",
    "contract",
    "deterministic",
    "finite_differences",
    "padding",
    "pads_hidden",
    "shapes",
    "strided",
    "unmodified",
]
