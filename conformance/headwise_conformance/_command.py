"""`headwise conformance`."""

import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import click

from headwise.services import json_option, print_json, replacing


@click.command("conformance")
@click.argument("device", required=False)
@click.option(
    "-k",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only the cases whose names contain PATTERN, where * stands for anything. Repeat it to add more.",
)
@click.option("--max-size", type=click.IntRange(1), metavar="N", help="Only the cases with no length or width above N.")
@click.option("--list", "list_only", is_flag=True, help="Print the names of the cases, and run nothing.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write a JUnit XML report.")
@click.option("-v", "--verbose", is_flag=True, help="Show every case, every failure and whole tracebacks.")
@json_option
def conformance_command(
    device: str | None,
    patterns: tuple[str, ...],
    max_size: int | None,
    list_only: bool,
    junit: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Check that a backend computes what the reference does.

    DEVICE is numpy, torch:cuda, your own backend's name and so on; by default HEADWISE_DEVICE, or cpu.
    """
    from headwise_conformance import _reports
    from headwise_conformance._runner import run, selection

    if list_only:
        chosen = selection(patterns, max_size)
        if as_json:
            print_json([{"name": case.name, "size": case.size} for case in chosen])
        else:
            click.echo("\n".join(case.name for case in chosen))
        return
    # The file is opened first, so that a bad path is refused before the run.
    with replacing(junit) if junit else nullcontext() as draft:
        with redirect_stdout(sys.stderr):  # a backend's own prints are not results
            report = run(device, patterns, max_size=max_size, progress=True)
        device = device or report.device
        if draft:
            draft.write_bytes(_reports.as_junit(report, device))
    if as_json:
        print_json(_reports.as_json(report, device))
    else:
        _reports.print_report(report, device, verbose)
    sys.exit(0 if report.ok else 1)
