"""A run as a terminal table, as JSON and as JUnit XML."""

import math
import shlex
from dataclasses import asdict
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

import click

from headwise.services import print_table, printable
from headwise_conformance._runner import STATUSES, Report, Result

FORMAT_VERSION = 1

_MOST_FAILURES = 20
_WORDS = {"expected": "failed as expected", "stale": "stale"}


def rerun_command(device: str, result: Result) -> str:
    selection = [] if result.group == "expected_failures" else ["-k", result.name]
    return shlex.join(["headwise", "conformance", device, *selection])


def _groups(report: Report) -> dict[str, Report]:
    return {
        group: Report(report.device, list(results)) for group, results in groupby(report.results, lambda r: r.group)
    }


def print_report(report: Report, device: str, verbose: bool) -> None:
    """`device` is the name as the user gave it, which is sure to work again."""
    if verbose:
        rows = ((r.name, r.status, _figure(r.error), _figure(r.tolerance), f"{r.seconds:.2f}") for r in report.results)
        print_table(("case", "status", "error", "tolerance", "seconds"), rows)
        click.echo()
    failures = report.failures
    for result in failures if verbose else _spread(failures):
        detail = result.trace.rstrip() if verbose and result.trace else result.message
        lines = [*detail.splitlines(), f"rerun: {rerun_command(device, result)}"]
        click.echo("\n  ".join(map(printable, [f"{result.status.upper()} {result.name}", *lines])) + "\n")
    if not verbose and len(failures) > _MOST_FAILURES:
        click.echo(f"{len(failures) - _MOST_FAILURES} more failures are shown by --verbose.\n")
    print_table(
        ("group", *STATUSES, "error / tolerance"),
        ((name, *map(str, part.counts.values()), _nearest(part)) for name, part in _groups(report).items()),
    )
    if notes := [printable(f"{r.name}: {r.message}") for r in report.results if r.status == "passed" and r.message]:
        click.echo("\n".join(["", *notes]))
    counts = ", ".join(f"{count} {_WORDS.get(status, status)}" for status, count in report.counts.items() if count)
    seconds = sum(result.seconds for result in report.results)
    click.echo(printable(f"\n{'OK' if report.ok else 'FAILED'} on {report.device}: {counts} ({seconds:.1f} s)", "\n"))


def _spread(failures: list[Result]) -> list[Result]:
    """The failures to show, taken from each group in turn."""
    ranked = [(rank, r) for _, group in groupby(failures, lambda r: r.group) for rank, r in enumerate(group)]
    shown = {result.name for _, result in sorted(ranked, key=lambda pair: pair[0])[:_MOST_FAILURES]}
    return [result for result in failures if result.name in shown]


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}"


def _nearest(report: Report) -> str:
    ratios = [r.error / r.tolerance for r in report.results if r.error is not None and r.tolerance]
    return f"{max(ratios):.2g}" if ratios else ""


def as_json(report: Report, device: str) -> dict[str, Any]:
    def entry(result: Result) -> dict[str, Any]:
        error = None if result.error is None or math.isinf(result.error) else result.error  # JSON has no infinity
        return asdict(result) | {"group": result.group, "error": error, "rerun": rerun_command(device, result)}

    return {
        "format_version": FORMAT_VERSION,
        "device": report.device,
        "ok": report.ok,
        "counts": report.counts,
        "results": [entry(result) for result in report.results],
    }


def as_junit(report: Report, device: str) -> bytes:
    """Unsupported cases and expected failures are both `skipped`, told apart by `type`."""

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
            names = {"classname": printable(f"{report.device}.{group}"), "name": printable(result.name)}
            entry = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
            if result.status != "passed":
                tag = "failure" if result.status in ("failed", "stale") else "skipped"
                verdict = ElementTree.SubElement(entry, tag, type=result.status, message=printable(result.message))
                if tag == "failure":
                    text = f"{result.trace or result.message}\nrerun: {rerun_command(device, result)}"
                    verdict.text = printable(text, "\n")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document
