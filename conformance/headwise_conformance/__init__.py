"""The suite that every headwise backend passes. See docs/reference/conformance.md.

pytest imports this package in every project on the machine, so its names load when they are first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headwise_conformance._case import Case, cases
    from headwise_conformance._runner import Report, Result, run

__all__ = ["Case", "Report", "Result", "cases", "run"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'_case' if name in ('Case', 'cases') else '_runner'}"), name)
