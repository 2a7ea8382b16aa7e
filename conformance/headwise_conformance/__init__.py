"""The suite that every headwise backend passes. See docs/reference/conformance.md.

pytest imports this package in every project on the machine, so its names load when they are first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headwise_conformance._case import Case
    from headwise_conformance._check_module import check_module
    from headwise_conformance._reports import load_report
    from headwise_conformance._results import Report, Result
    from headwise_conformance._runner import check_attention, run
    from headwise_conformance._selection import cases

__all__ = ["Case", "Report", "Result", "cases", "check_attention", "check_module", "load_report", "run"]

_HOMES = {
    "Case": "_case",
    "Report": "_results",
    "Result": "_results",
    "cases": "_selection",
    "check_attention": "_runner",
    "check_module": "_check_module",
    "load_report": "_reports",
    "run": "_runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
