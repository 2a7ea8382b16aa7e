"""Runs one case on a backend, and judges it."""

import time
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import headwise as hw
from headwise_conformance._case import Case, matches
from headwise_conformance._functions.backend import FunctionBackend
from headwise_conformance._own_code import bypassed, counting, described, own_kernels
from headwise_conformance._results import Result
from headwise_conformance._selection import cases
from headwise_conformance._trial import CheckError, Comparison, Trial, UnsupportedError


class Declared(NamedTuple):
    """What a backend says of itself."""

    name: str
    dtypes: Sequence[str]
    expected_failures: Mapping[str, str]
    kernels: Mapping[str, str]
    warnings: Sequence[str]
    uncovered: Sequence[str] | None  # of a function: the dimensions that it has no parameter for

    @staticmethod
    def by(backend: hw.Backend) -> "Declared":
        known = backend.expected_failures
        if not hasattr(known, "items") or not all(
            isinstance(text, str) and text.strip() for pair in known.items() for text in pair
        ):
            raise hw.ConfigError(f"expected_failures must map each pattern to a reason, both as text, got {known!r}")
        kernels = {name: getattr(home, "__name__", "a patch") for name, home in own_kernels(backend).items()}
        uncovered = backend.uncovered if isinstance(backend, FunctionBackend) else None
        return Declared(backend.name, tuple(backend.dtypes), dict(known), kernels, bypassed(backend), uncovered)

    def unmatched(self) -> list[Result]:
        """A stale result for each expected failure that names no case."""
        return [
            Result(f"expected_failures/{pattern}", "stale", f"no case matches this expected failure ({reason})")
            for pattern, reason in self.expected_failures.items()
            if not cases(pattern)
        ]

    def unsupported(self, case: Case) -> Result | None:
        if case.dtype in self.dtypes:
            return None
        return Result(case.name, "unsupported", f"{self.name} does not declare {case.dtype}")

    def judged(self, result: Result) -> Result:
        """A passed or failed result, in the light of the expected failures."""
        reason = next((why for pattern, why in self.expected_failures.items() if matches(pattern, result.name)), None)
        if reason is None or result.status == "unsupported":
            return result
        if result.status == "failed":
            return replace(result, status="expected", message=f"{reason} ({result.message})")
        return replace(result, status="stale", message=f"it passes, but is declared an expected failure ({reason})")


def run_case(backend: hw.Backend, case: Case) -> Result:
    declared = Declared.by(backend)
    return declared.unsupported(case) or declared.judged(attempt(backend, case))


def attempt(backend: hw.Backend, case: Case) -> Result:
    """A passed, failed or unsupported result."""
    trial, started, trace = Trial(backend, case.dtype, case.name), time.perf_counter(), ""
    notes = backend.notes if isinstance(backend, FunctionBackend) else set()
    notes.clear()
    comparison: Comparison | None = None
    with counting(backend) as counts:
        try:
            backend.synchronize()  # one that compiles in the background would otherwise have its stand-ins checked
            with warnings.catch_warnings(), backend.guard():  # cases call kernels directly too
                warnings.simplefilter("ignore", RuntimeWarning)  # cases feed in NaN and infinity on purpose
                case._check(trial)
            backend.synchronize()  # so that a fault on the device is charged to this case
            trial.require(trial.checks, "the case checked nothing")
            status, message, comparison = "passed", "\n".join(filter(None, [trial.note, *notes])), trial.closest
        except UnsupportedError as reason:
            status, message = "unsupported", str(reason)
        except CheckError as error:
            status, message, comparison = "failed", str(error), error.comparison
        except (Exception, SystemExit) as error:
            status, message, trace = "failed", described(error, backend), traceback.format_exc()
    result = Result(case.name, status, message, time.perf_counter() - started, trace=trace, calls=dict(+counts))
    if comparison is None:
        return result
    return replace(result, error=comparison.worst.error, tolerance=comparison.tolerance, index=comparison.worst.at)
