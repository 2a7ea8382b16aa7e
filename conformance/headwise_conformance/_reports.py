"""A run as a terminal table, as JSON and as JUnit XML."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import click

import headwise as hw
from headwise._internal.services import PathLike, print_table, printable
from headwise_conformance._results import MAX_SHOWN, STATUSES, Report, Result, Timing, by_group, result_from, shown

FORMAT_VERSION = 1

_WORDS = {"expected": "failed as expected", "stale": "stale"}


def rerun_command(target: Sequence[str], result: Result, selection: tuple[str, ...] = ()) -> str:
    """`target` is the arguments that say what is checked.

    `selection` is that of the run, which is repeated for a failure that needs many earlier cases.
    """
    if result.group == "expected_failures":
        options = []
    elif result.alone is False and not result.after:
        options = [*selection, "--until", result.name]
    else:
        options = [word for name in (*result.after, result.smallest or result.name) for word in ("-k", name)]
        if result.group == "model" and not result.smallest:
            options = [*selection[: 4 if selection[2:3] in (("--text",), ("--image",)) else 2], *options]
    return shlex.join(["headwise", "conformance", *target, *options])


def _advice(target: Sequence[str], result: Result, report: Report) -> list[str]:
    lines = [f"it shrinks to {result.smallest}"] if result.smallest else []
    if result.alone is False:
        lines.append("the backend's results depend on earlier calls, or on chance, so the rerun has earlier cases")
    return [*lines, f"rerun: {rerun_command(target, result, report.selection)}"]


def _groups(report: Report) -> dict[str, Report]:
    return {group: Report(report.device, results) for group, results in by_group(report.results).items()}


def print_report(report: Report, target: Sequence[str], verbose: bool) -> None:
    """`target` has the device as the user gave it, which is sure to work again."""
    if verbose:
        rows = ((r.name, r.status, _figure(r.error), _figure(r.tolerance), f"{r.seconds:.2f}") for r in report.results)
        print_table(("case", "status", "error", "tolerance", "seconds"), rows)
        click.echo()
    failures = report.failures
    for result in failures if verbose else shown(failures):
        detail = result.trace.rstrip() if verbose and result.trace else result.message
        lines = [*detail.splitlines(), *_advice(target, result, report)]
        click.echo("\n  ".join(map(printable, [f"{result.status.upper()} {result.name}", *lines])) + "\n")
    if not verbose and len(failures) > MAX_SHOWN:
        click.echo(f"{len(failures) - MAX_SHOWN} more failures are shown by --verbose.\n")
    print_table(
        ("group", *STATUSES, "error / tolerance"),
        ((name, *map(str, part.counts.values()), _nearest(part)) for name, part in _groups(report).items()),
    )
    if report.kernels:
        click.echo()
        calls = ((name, report.kernels[name], str(count)) for name, count in report.calls.items())
        print_table(("own kernel", "defined in", "calls"), calls)
    if report.timed_against:
        click.echo()
        _print_timings(report)
    if report.notes:
        click.echo("\n".join(["", *map(printable, report.notes)]))
    counts = ", ".join(f"{count} {_WORDS.get(status, status)}" for status, count in report.counts.items() if count)
    counts = ", ".join(filter(None, [counts, f"{report.not_run} not run" if report.not_run else ""])) or "no results"
    seconds = sum(result.seconds for result in report.results)
    if "--seed" in report.selection:
        counts += f", drawn with --seed {report.selection[report.selection.index('--seed') + 1]}"
    verdict = "INTERRUPTED" if report.interrupted is not None else "OK" if report.ok else "FAILED"
    click.echo(printable(f"\n{verdict} on {report.device}: {counts} ({seconds:.1f} s)", "\n"))


def _print_timings(report: Report) -> None:
    def cells(timing: Timing) -> tuple[str, ...]:
        name, pass_name, own, other = timing
        return name.partition(".")[2], pass_name, f"{1e3 * own:.3f}", f"{1e3 * other:.3f}", f"{other / own:.2f}"

    header = ("row", "pass", f"{report.device}, ms", f"{report.timed_against}, ms", "speed-up")
    print_table(header, map(cells, report.timings))


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def _nearest(report: Report) -> str:
    ratios = [r.error / r.tolerance for r in report.results if r.error is not None and r.tolerance]
    return f"{max(ratios):.2g}" if ratios else ""


def as_json(report: Report, target: Sequence[str]) -> dict[str, Any]:
    def entry(result: Result) -> dict[str, Any]:
        error = None if result.error is None or math.isinf(result.error) else result.error  # JSON has no infinity
        rerun = rerun_command(target, result, report.selection)
        return asdict(result) | {"group": result.group, "error": error, "rerun": rerun}

    return {
        "format_version": FORMAT_VERSION,
        "device": report.device,
        "ok": report.ok,
        "counts": report.counts,
        "selection": report.selection,
        "not_run": report.not_run,
        "interrupted": report.interrupted,
        "kernels": report.kernels,
        "calls": report.calls,
        "warnings": report.warnings,
        "timed_against": report.timed_against,
        "timings": [timing._asdict() for timing in report.timings],
        "results": [entry(result) for result in report.results],
    }


def load_report(path: PathLike) -> Report:
    """Open what `headwise conformance --json` printed."""
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
        version = document["format_version"]
        if version == FORMAT_VERSION:
            return _report_from(document)
    except OSError as error:
        kind = hw.MissingFileError if isinstance(error, FileNotFoundError) else hw.FileError
        raise kind(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise hw.FormatError(f"{path} is not the JSON report of a conformance run: {cause}") from error
    raise hw.FormatError(f"{path} has format version {version!r}, and this headwise reads version {FORMAT_VERSION}")


def _report_from(document: dict[str, Any]) -> Report:
    results = [result_from(entry) for entry in document["results"]]
    if not all(isinstance(result.name, str) and result.status in STATUSES for result in results):
        raise ValueError("a result has no name or no known status")
    results = [replace(r, error=math.inf) if r.error is None and r.tolerance is not None else r for r in results]
    running = document.get("interrupted")
    extra = (
        tuple(document.get("selection", ())),
        document.get("not_run", 0),
        running if running is None else (*running,),
        dict(document.get("kernels", {})),
        tuple(document.get("warnings", ())),
        document.get("timed_against"),
        [Timing(**entry) for entry in document.get("timings", ())],
    )
    return Report(document["device"], results, *extra)


def as_junit(report: Report, target: Sequence[str]) -> bytes:
    """Unsupported cases and expected failures are both `skipped`, told apart by `type`."""
    if report.interrupted is not None:  # as failures, so that no reader takes the run for a whole one
        names = report.interrupted or ("run/between_cases",)
        stopped = [Result(name, "failed", "the run was interrupted here") for name in names]
        report = replace(report, results=[*report.results, *stopped])

    def totals(part: Report) -> dict[str, str]:
        return {
            "tests": str(len(part.results)),
            "failures": str(len(part.failures)),
            "errors": "0",
            "skipped": str(part.counts["unsupported"] + part.counts["expected"]),
            "time": f"{sum(result.seconds for result in part.results):.3f}",
        }

    root = ElementTree.Element("testsuites", totals(report), name=printable(f"headwise conformance {report.device}"))
    for group, part in _groups(report).items():
        suite = ElementTree.SubElement(root, "testsuite", totals(part), name=group)
        for result in part.results:
            labels = {"classname": printable(f"{report.device}.{group}"), "name": printable(result.name)}
            entry = ElementTree.SubElement(suite, "testcase", labels, time=f"{result.seconds:.3f}")
            if result.status != "passed":
                tag = "failure" if result.status in ("failed", "stale") else "skipped"
                verdict = ElementTree.SubElement(entry, tag, type=result.status, message=printable(result.message))
                if tag == "failure":
                    text = "\n".join([result.trace or result.message, *_advice(target, result, report)])
                    verdict.text = printable(text, "\n")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document
