"""The verdicts of a run, as plain data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

STATUSES = ("passed", "failed", "unsupported", "expected", "stale")
MAX_SHOWN = 20


@dataclass(frozen=True)
class Result:
    """The verdict on one case.

    Attributes:
        status: "passed"; "failed"; "unsupported", for a dtype or option that is not declared; "expected", for a
            failure that it declares; or "stale", for a declared failure that does not happen.
        error, tolerance, index: of the comparison that failed, or else of the one that came nearest to failing.
        trace: the traceback, if the backend raised.
        smallest: the name of the case that a failure was shrunk to.
        alone: whether a failure shows in a new process that runs nothing else; None if that was not tried.
        after: if not, a few earlier cases that bring it back, where such were found.
        calls: how often the case reached each of the backend's own kernels.
    """

    name: str
    status: str
    message: str = ""
    seconds: float = 0.0
    error: float | None = None
    tolerance: float | None = None
    index: tuple[int, ...] | None = None
    trace: str = ""
    smallest: str = ""
    alone: bool | None = None
    after: tuple[str, ...] = ()
    calls: Mapping[str, int] = field(default_factory=dict, hash=False)

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


class Timing(NamedTuple):
    """The fastest call of one pass of a case, on the backend and on the second device."""

    name: str
    pass_name: str
    seconds: float
    other_seconds: float


@dataclass(frozen=True)
class Report:
    """The results of one run, in order.

    Attributes:
        selection: the options of the command that select the same cases.
        not_run: how many selected cases have no result, since the run stopped early.
        interrupted: the cases that were under way when the run was interrupted; None if it was not.
        kernels: the class that defines each of the backend's own kernels. The others are headwise's defaults.
        warnings: the kinds of call that pass by those kernels.
        timed_against, timings: the second device, and the times.
    """

    device: str
    results: Sequence[Result]
    selection: tuple[str, ...] = ()
    not_run: int = 0
    interrupted: tuple[str, ...] | None = None
    kernels: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    timed_against: str | None = None
    timings: Sequence[Timing] = ()

    @property
    def calls(self) -> dict[str, int]:
        """How often the run reached each of the backend's own kernels."""
        return {name: sum(result.calls.get(name, 0) for result in self.results) for name in self.kernels}

    @property
    def notes(self) -> list[str]:
        """The warnings, what passed cases have remarked, and why others are unsupported."""
        lines = list(self.warnings)
        for status in ("passed", "unsupported"):
            remarks = [
                (r.name, part) for r in self.results if r.status == status for part in r.message.split("\n") if part
            ]
            names = {remark: name for name, remark in remarks}
            for remark, count in Counter(remark for _, remark in remarks).most_common(MAX_SHOWN):
                lines.append(f"{names[remark] if count == 1 and status == 'passed' else f'{count} {status}'}: {remark}")
        return lines

    @property
    def counts(self) -> dict[str, int]:
        return {status: sum(result.status == status for result in self.results) for status in STATUSES}

    @property
    def failures(self) -> list[Result]:
        """The results that are failed or stale."""
        return [result for result in self.results if result.status in ("failed", "stale")]

    @property
    def ok(self) -> bool:
        return not self.failures and self.interrupted is None

    def __str__(self) -> str:
        """The counts, a line for each of the first failures, and the notes."""
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)
        failures = (f"{r.name}: {r.message}" for r in shown(self.failures))
        return "\n".join([f"{counts} on {self.device}", *failures, *self.notes])


def result_from(entry: Mapping[str, Any]) -> Result:
    """From JSON, which has lists for tuples."""
    known = {each.name: entry[each.name] for each in fields(Result) if each.name in entry}
    values: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}
    return Result(**values)


def by_group(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return groups


def shown(failures: Sequence[Result]) -> list[Result]:
    """The failures to show: those that were shrunk, and then some from each group in turn."""
    ranked = [(-1 if r.smallest else rank, r) for group in by_group(failures).values() for rank, r in enumerate(group)]
    names = {result.name for _, result in sorted(ranked, key=lambda pair: pair[0])[:MAX_SHOWN]}
    return [result for result in failures if result.name in names]
