"""A case, and the register of those that are written out in `_cases`."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

from headwise_conformance._trial import Trial

GROUPS = (
    "shapes",
    "errors",
    "forward",
    "gradient",
    "relevance",
    "cache",
    "masks",
    "strides",
    "unmodified",
    "determinism",
    "extremes",
    "sizes",
    "values",
    "calls",
    "model",
)
ALL = ("float32", "float64", "float16", "bfloat16")
FULL_PRECISION = ("float32", "float64")
HALF_PRECISION = ("float16", "bfloat16")
OPT_IN = "past_int32"  # these cases need tens of gigabytes, so only a pattern with this word selects them

Check = Callable[[Trial], None]

# Nothing that a shell or pytest's -k would read as syntax.
_NAME = re.compile(rf"({'|'.join(GROUPS)})(/[a-z0-9_.+-]+)+")


@dataclass(frozen=True)
class Case:
    """One check in one dtype.

    Attributes:
        name: `group/subject/.../dtype`. As a pattern, it selects this case alone.
        size: the longest length or width in it, by which a slow device can be given the small cases only.
        table: the table whose kernels it calls directly, if any.
    """

    name: str
    size: int
    _check: Check = field(repr=False, compare=False)
    table: str = field(default="", repr=False, compare=False)

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    @property
    def dtype(self) -> str:
        return self.name.rpartition("/")[2]


_registered: dict[str, Case] = {}


def case(name: str, dtypes: Sequence[str] = ALL, size: int = 16, table: str = "") -> Callable[[Check], Check]:
    """Add the decorated check to the suite, as `name/dtype` for each dtype."""

    def register(check: Check) -> Check:
        for dtype in dtypes:
            full = f"{name}/{dtype}"
            if not _NAME.fullmatch(full) or full in _registered:
                raise ValueError(f"a case's name must be new and match {_NAME.pattern}, got {full!r}")
            _registered[full] = Case(full, size, check, table)
        return check

    return register


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` is found in `name`. `*` stands for anything, and case and outer spaces do not matter."""
    position = 0
    for part in pattern.strip().lower().split("*"):
        position = name.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True


@cache
def written() -> dict[str, Case]:
    """The cases of `_cases`, by name."""
    package = import_module("headwise_conformance._cases")
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")
    return _registered
