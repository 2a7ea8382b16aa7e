"""Holds the measurements to their targets, and writes everything as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.gpu.checks import Check

Measured = Mapping[str, Mapping[str, Mapping[str, Any]]]  # by device, then by name
_AGREEMENT = 0.1  # of the largest value; two right answers in bfloat16 differ by a few hundredths at most
_MOST_FAILURES = 20


@dataclass(frozen=True)
class Row:
    """`verdict` is "met", "missed", "wrong answer" or "not measured"."""

    device: str
    work: str
    figure: str
    target: str
    verdict: str


def rows(measured: Measured, tokens: int) -> Iterator[Row]:
    torch = next((found for device, found in measured.items() if device.startswith("torch")), {})
    for device, ours in measured.items():
        is_cupy = device.startswith("cupy")
        both, exact = ours.get("both_ways"), ours.get("relevance")
        yield _race(device, "both ways, against SDPA", both, torch.get("sdpa"), 0.5 if is_cupy else 1 / 1.05)
        if is_cupy:
            dense = measured.get("cupy", {}).get("dense_both_ways")
            yield _race(device, "both ways, against the dense CuPy formula", both, dense, 3)
            yield _race(
                device, "exact relevance, against its own backward", exact, ours.get("backward"), 1 / 1.3, False
            )
            yield _race(
                device, "exact relevance, against the dense rule in torch", exact, torch.get("dense_relevance"), 3
            )
            yield _growth(device, ours.get("relevance_x4"), ours.get("relevance_x16"), 16 * tokens)


def _race(device: str, work: str, ours: Any, peer: Any, least: float, same_answer: bool = True) -> Row:
    target = f"at least {least:.2f}x"
    if problem := _problem(ours, peer):
        return Row(device, work, problem, target, "not measured")
    speed = peer["seconds"] / ours["seconds"]
    figure = f"{speed:.2f}x as fast ({1000 * ours['seconds']:.2f} ms and {1000 * peer['seconds']:.2f} ms)"
    found, expected = np.array(ours["answer"]), np.array(peer["answer"])
    if same_answer and not np.all(np.abs(found - expected).max(axis=1) <= _AGREEMENT * np.abs(expected).max(axis=1)):
        return Row(device, work, figure, target, "wrong answer")
    return Row(device, work, figure, target, "met" if speed >= least else "missed")


def _growth(device: str, shorter: Any, longer: Any, tokens: int) -> Row:
    work, target = f"exact relevance at {tokens:,} tokens", "at most 4.4x the memory of a quarter of the length"
    if problem := _problem(shorter, longer):
        return Row(device, work, problem, target, "not measured")
    growth = longer["bytes"] / shorter["bytes"]
    figure = f"{growth:.2f}x ({longer['bytes'] / 2**30:.1f} GiB, {longer['seconds']:.1f} s)"
    return Row(device, work, figure, target, "met" if growth <= 4.4 else "missed")


def _problem(*measurements: Any) -> str | None:
    problems = ("one side did not run" if each is None else each.get("error") for each in measurements)
    return next(filter(None, problems), None)


def markdown(machines: Mapping[str, str], checks: Sequence[Check], table: Sequence[Row], tokens: int) -> str:
    lines = ["# GPU report", "", *(f"- `{device}`: {machine}" for device, machine in machines.items())]
    lines += ["", "## Checks", "", "| check | passed | result | seconds |", "|---|---|---|---|"]
    lines += [_line(c.name, "yes" if c.passed else "**no**", c.summary, f"{c.seconds:.0f}") for c in checks]
    lines += ["", "## Speed", "", f"Causal attention in bfloat16, with 16 heads of 128 and {tokens:,} tokens.", ""]
    lines += ["| device | work | figure | target | verdict |", "|---|---|---|---|---|"]
    lines += [_line(row.device, row.work, row.figure, row.target, row.verdict) for row in table]
    for check in checks:
        if check.failures:
            more = len(check.failures) - _MOST_FAILURES
            shown = [*check.failures[:_MOST_FAILURES], *[f"and {more} more, in report.json"] * (more > 0)]
            lines += ["", f"## Failures of {check.name}", "", *(f"    {failure}" for failure in shown)]
    return "\n".join(lines) + "\n"


def _line(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
