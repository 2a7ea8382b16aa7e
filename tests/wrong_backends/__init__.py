"""Backends with one realistic fault each. Every module in this folder is found by itself.

    @wrong("relevance", "kernel.attention", stage="context")
    class ProductRuleWithoutItsTwo(ReferenceBackend): ...

`wrong_backends()` gives their records by class name, and `record.backend()` makes one.
"""

import pkgutil
from dataclasses import dataclass
from importlib import import_module

from headwise.backend import ReferenceBackend


class WithFloat16(ReferenceBackend):
    """A right backend, for faults that need 16 bits to show."""

    dtypes = ("float32", "float64", "float16")


@dataclass(frozen=True)
class Wrong:
    backend: type
    group: str
    only: str
    stage: str | None

    @property
    def pattern(self):
        return f"{self.group}/*{self.only}"


_found = {}


def wrong(group, only="", *, stage=None):
    """Record a backend that cases of `group` must catch.

    `only` narrows those cases by a pattern, to keep the test quick. `stage` is how the name of the stage that holds
    the fault ends, where a diff of a multi-head attention layer would show it.
    """

    def record(backend):
        assert backend.__name__ not in _found
        backend.name = backend.__name__.lower()
        _found[backend.__name__] = Wrong(backend, group, only, stage)
        return backend

    return record


def wrong_backends():
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return dict(_found)
