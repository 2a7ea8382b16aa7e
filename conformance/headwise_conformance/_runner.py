"""Runs cases on a backend, and judges each."""

import time
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import headwise as hw
from headwise.services import Device
from headwise.services import progress as show_progress
from headwise_conformance._case import Case, cases, matches
from headwise_conformance._trial import CheckError, Comparison, Trial

STATUSES = ("passed", "failed", "unsupported", "expected", "stale")


@dataclass(frozen=True)
class Result:
    """The verdict on one case.

    Attributes:
        status: "passed"; "failed"; "unsupported", in a dtype that the backend does not declare; "expected", for a
            failure that it declares; or "stale", for a declared failure that does not happen.
        error, tolerance, index: of the comparison that failed, or else of the one that came nearest to failing.
        trace: the traceback, if the backend raised.
    """

    name: str
    status: str
    message: str = ""
    seconds: float = 0.0
    error: float | None = None
    tolerance: float | None = None
    index: tuple[int, ...] | None = None
    trace: str = ""

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class Report:
    """The results of one run, in order."""

    device: str
    results: Sequence[Result]

    @property
    def counts(self) -> dict[str, int]:
        return {status: sum(result.status == status for result in self.results) for status in STATUSES}

    @property
    def failures(self) -> list[Result]:
        """The results that are failed or stale."""
        return [result for result in self.results if result.status in ("failed", "stale")]

    @property
    def ok(self) -> bool:
        return not self.failures


def run(
    device: Device = None, pattern: str | Sequence[str] = (), *, max_size: int | None = None, progress: bool = False
) -> Report:
    """Run the cases that `cases(pattern, max_size=max_size)` gives, on a device's name or a backend.

    A selection with no case that the device can run raises `ConfigError`.
    """
    backend, chosen = hw.get_backend(device), selection(pattern, max_size)
    if not any(each.dtype in backend.dtypes for each in chosen):
        raise hw.ConfigError(
            f"every selected case is in a dtype that {backend.name!r} lacks; it declares {', '.join(backend.dtypes)}"
        )
    results = unmatched_expectations(backend)
    with show_progress(f"conformance of {backend.name}", len(chosen), progress) as step:
        for each in chosen:
            results.append(run_case(backend, each))
            step()
    return Report(backend.name, results)


def selection(pattern: str | Sequence[str], max_size: int | None) -> list[Case]:
    chosen = cases(pattern, max_size=max_size)
    if not chosen:
        size = "" if max_size is None else f" with a size of at most {max_size}"
        asked = " or ".join(map(repr, [pattern] if isinstance(pattern, str) else pattern or ["*"]))
        raise hw.ConfigError(f"no case matches {asked}{size}; `headwise conformance --list` gives the names")
    return chosen


def unmatched_expectations(backend: hw.Backend) -> list[Result]:
    """A stale result for each expected failure that names no case."""
    declared = backend.expected_failures
    if not hasattr(declared, "items") or not all(
        isinstance(text, str) and text.strip() for pair in declared.items() for text in pair
    ):
        raise hw.ConfigError(f"expected_failures must map each pattern to a reason, both as text, got {declared!r}")
    return [
        Result(f"expected_failures/{pattern}", "stale", f"no case matches this expected failure ({reason})")
        for pattern, reason in declared.items()
        if not cases(pattern)
    ]


def run_case(backend: hw.Backend, case: Case) -> Result:
    if case.dtype not in backend.dtypes:
        return Result(case.name, "unsupported", f"{backend.name} does not declare {case.dtype}")
    trial, started = Trial(backend, case.dtype, case.name), time.perf_counter()
    comparison: Comparison | None
    try:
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
    reason = next((why for pattern, why in backend.expected_failures.items() if matches(pattern, case.name)), None)
    if reason is not None and status == "failed":
        status, message = "expected", f"{reason} ({message})"
    elif reason is not None:
        status, message = "stale", f"it passes, but is declared an expected failure ({reason})"
    seconds = time.perf_counter() - started
    if comparison is None:
        return Result(case.name, status, message, seconds, trace=trace)
    return Result(
        case.name, status, message, seconds, comparison.worst.error, comparison.tolerance, comparison.worst.at
    )
