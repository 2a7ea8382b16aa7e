"""A backend's own code, as against headwise's: which kernels it has, how often they run, and where it raised."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import headwise as hw
from headwise.backend import covered_options
from headwise_conformance._tables import KERNELS, TABLES

_NOT_OWN = {"headwise", "headwise_conformance", "abc", "builtins"}


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def own_packages(backend: hw.Backend) -> set[str]:
    """Those that define the backend's classes, its patches, or the function that it stands for."""
    parts = [*type(backend).__mro__, *filter(callable, vars(backend).values())]
    parts += [part.func for part in parts if hasattr(part, "func")]
    return {_package(getattr(part, "__module__", "builtins")) for part in parts} - _NOT_OWN


def own_kernels(backend: hw.Backend) -> dict[str, Any]:
    """For each kernel that is not headwise's own, the class that defines it, or the backend if it was patched."""
    homes = {name: home for home in (*type(backend).__mro__[::-1], backend) for name in vars(home).keys() & KERNELS}
    own = {name for name, home in homes.items() if home is backend or _package(home.__module__) not in _NOT_OWN}
    return {name: homes[name] for name in KERNELS if name in own}


def bypassed(backend: hw.Backend) -> list[str]:
    """A sentence for each kind of call that passes by the backend's own kernels, for want of a declaration."""
    own, notes = own_kernels(backend), []
    options = [name for name in hw.Backend.attention_options if name not in covered_options(backend)]
    if options and not own.keys().isdisjoint(TABLES["attention"].kernels):
        notes.append(
            f"Calls with {', '.join(options)} run on headwise's shared code, and not on this backend's attention "
            "kernels. Each class that defines one of those must name an option in its own `attention_options`."
        )
    if lost := [dtype for dtype in backend.narrow_dtypes if not backend.takes_narrow(dtype)]:
        notes.append(f"{' and '.join(lost)} weights are widened first, since `narrow_dtypes` is not inherited.")
    return notes


@contextmanager
def counting(backend: hw.Backend) -> Iterator[Counter[str]]:
    """Count the calls of the backend's own kernels.

    Each is wrapped where it is defined. A wrapper on the instance would count as a patch, and change what reaches it.
    """
    counts = Counter[str]()

    def counted(name: str, kernel: Any, is_bound: bool) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if is_bound:
                counts[name] += 1
                return kernel(*arguments, **options)
            self, *rest = arguments
            counts[name] += self is backend
            return (kernel.__get__(self, type(self)) if hasattr(kernel, "__get__") else kernel)(*rest, **options)

        return call

    with ExitStack() as stack:
        for name, home in own_kernels(backend).items():
            stack.callback(setattr, home, name, kernel := vars(home)[name])
            setattr(home, name, counted(name, kernel, home is backend))
        yield counts


def described(error: BaseException, backend: hw.Backend) -> str:
    """With the innermost frame in the backend's own code, or else the innermost of all."""
    frames, own = list(traceback.walk_tb(error.__traceback__)), own_packages(backend)
    frame, line = ([each for each in frames if _package(each[0].f_globals.get("__name__")) in own] or frames)[-1]
    return f"{type(error).__name__} in {frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{line}): {error}"
