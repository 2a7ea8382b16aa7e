"""Runs one case on a backend, and judges it."""

import time
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import headwise as hw
from headwise_conformance._case import Case, matches
from headwise_conformance._results import Result
from headwise_conformance._selection import cases
from headwise_conformance._trial import CheckError, Comparison, Trial


class Declared(NamedTuple):
    """What a backend says of itself."""

    name: str
    dtypes: tuple[str, ...]
    expected_failures: Mapping[str, str]

    @staticmethod
    def by(backend: hw.Backend) -> "Declared":
        known = backend.expected_failures
        if not hasattr(known, "items") or not all(
            isinstance(text, str) and text.strip() for pair in known.items() for text in pair
        ):
            raise hw.ConfigError(f"expected_failures must map each pattern to a reason, both as text, got {known!r}")
        return Declared(backend.name, tuple(backend.dtypes), dict(known))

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
        if reason is None:
            return result
        if result.status == "failed":
            return replace(result, status="expected", message=f"{reason} ({result.message})")
        return replace(result, status="stale", message=f"it passes, but is declared an expected failure ({reason})")


def run_case(backend: hw.Backend, case: Case) -> Result:
    declared = Declared.by(backend)
    return declared.unsupported(case) or declared.judged(attempt(backend, case))


def attempt(backend: hw.Backend, case: Case) -> Result:
    """A passed or a failed result."""
    trial, started = Trial(backend, case.dtype, case.name), time.perf_counter()
    comparison: Comparison | None
    try:
        backend.synchronize()  # one that compiles in the background would otherwise have its stand-ins checked
        with warnings.catch_warnings(), backend.guard():  # cases call kernels directly too
            warnings.simplefilter("ignore", RuntimeWarning)  # cases feed in NaN and infinity on purpose
            case._check(trial)
        backend.synchronize()  # so that a fault on the device is charged to this case
        trial.require(trial.checks, "the case checked nothing")
        status, message, comparison, trace = "passed", trial.note, trial.closest, ""
    except CheckError as error:
        status, message, comparison, trace = "failed", str(error), error.comparison, ""
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__} in {frame.name} ({Path(frame.filename).name}:{frame.lineno}): {error}"
        status, comparison, trace = "failed", None, traceback.format_exc()
    seconds = time.perf_counter() - started
    if comparison is None:
        return Result(case.name, status, message, seconds, trace=trace)
    return Result(
        case.name, status, message, seconds, comparison.worst.error, comparison.tolerance, comparison.worst.at
    )
