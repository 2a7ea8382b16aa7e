"""`headwise conformance`."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headwise import ConfigError
from headwise.services import json_option, print_json, printable, replacing

if TYPE_CHECKING:
    from headwise_conformance._selection import Selection

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("conformance")
@click.argument("device", required=False)
@click.option(
    "-k",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only the cases whose names contain PATTERN, where * stands for anything. Repeat it to add more.",
)
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave out the cases that match. It may be repeated.")
@click.option("--max-size", type=click.IntRange(1), metavar="N", help="Only the cases with no length or width above N.")
@click.option(
    "--quick", is_flag=True, help="A few hundred cases on few shapes, for a backend that compiles each shape."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Draw other rows from the tables, and run those.")
@click.option("--minutes", type=float, metavar="M", help="Go on drawing rows for so long.")
@click.option("--model", metavar="NAME", help="Run the kernel calls that this checkpoint makes.")
@click.option("--text", metavar="TEXT", help="The model's prompt, whose length its calls have.")
@click.option("--image", type=_FILE, help="The model's input, if it takes an image.")
@click.option("--last-failed", "--lf", is_flag=True, help="Only the cases that failed when this device last ran them.")
@click.option("--failed-in", type=_FILE, help="Only the cases that failed in this JSON report.")
@click.option("--until", metavar="NAME", help="Stop after the case of this name.")
@click.option("-x", "--exitfirst", is_flag=True, help="Stop at the first failure.")
@click.option("--shrink", is_flag=True, help="Shrink failed rows of the tables, as --seed, --minutes and --model do.")
@click.option(
    "-j", "--jobs", type=click.IntRange(0, 256), metavar="N", help="Worker processes: 1 by default, 0 to use this one."
)
@click.option(
    "--max-growth",
    type=click.IntRange(1),
    default=1000,
    show_default=True,
    metavar="MB",
    help="Replace a worker whose memory has grown by so much.",
)
@click.option("--list", "list_only", is_flag=True, help="Print the names of the cases, and run nothing.")
@click.option("--junit", type=_FILE, help="Also write a JUnit XML report.")
@click.option("-v", "--verbose", is_flag=True, help="Show every case, every failure and whole tracebacks.")
@json_option
def conformance_command(
    device: str | None,
    exitfirst: bool,
    shrink: bool,
    jobs: int | None,
    max_growth: int,
    list_only: bool,
    junit: Path | None,
    verbose: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Check that a backend computes what the reference does.

    DEVICE is numpy, torch:cuda, your own backend's name and so on; by default HEADWISE_DEVICE, or cpu.
    """
    from headwise_conformance import _last_failed, _reports
    from headwise_conformance._runner import Session

    asked = device or os.environ.get("HEADWISE_DEVICE", "").strip() or "cpu"
    if list_only:
        chosen = _selection(asked, **choice).checked()
        if as_json:
            print_json([{"name": case.name, "size": case.size} for case in chosen])
        else:
            click.echo("\n".join(case.name for case in chosen))
        return
    # The file is opened first, so that a bad path is refused before the run.
    with replacing(junit) if junit else nullcontext() as draft:
        shrink = shrink or choice["model"] is not None
        selection = _selection(asked, **choice)
        session = Session(device, selection, jobs, exitfirst=exitfirst, shrink=shrink, growth=max_growth)
        try:
            with redirect_stdout(sys.stderr), _termination_as_interrupt():  # a backend's own prints are not results
                session.run(progress=True)
            report = session.report()
        except KeyboardInterrupt:
            if session.declared is None:
                raise
            report = session.report(interrupted=True)
        device = device or report.device
        if draft:
            draft.write_bytes(_reports.as_junit(report, device))
    _last_failed.remember(asked, report)
    if as_json:
        print_json(_reports.as_json(report, device))
    else:
        _reports.print_report(report, device, verbose)
    if report.interrupted is not None:
        click.echo("".join(f"\nUnder way: {name}" for name in report.interrupted), err=True, nl=False)
        raise KeyboardInterrupt
    sys.exit(0 if report.ok else 1)


def _selection(
    device: str,
    patterns: tuple[str, ...],
    exclude: tuple[str, ...],
    max_size: int | None,
    quick: bool,
    seed: int | None,
    minutes: float | None,
    model: str | None,
    text: str | None,
    image: Path | None,
    last_failed: bool,
    failed_in: Path | None,
    until: str | None,
) -> "Selection":
    from headwise_conformance import _last_failed, _reports
    from headwise_conformance._model_calls import of_model
    from headwise_conformance._runner import chosen_seed
    from headwise_conformance._selection import Selection, by_name

    sources = {"--model": model is not None, "--last-failed": last_failed, "--failed-in": failed_in is not None}
    if len(given := [option for option, is_given in sources.items() if is_given]) > 1:
        raise ConfigError(f"{' and '.join(given)} each choose the cases; give one of them")
    if (text is not None) + (image is not None) > (model is not None):
        raise ConfigError("--text or --image, but not both, is the input of --model")
    selection = Selection(patterns, exclude, max_size, quick, chosen_seed(seed, minutes), minutes, until=until)
    if model is not None:
        return of_model(selection, model, image or text)
    if not given:
        return selection
    names = _last_failed.needed(_reports.load_report(failed_in)) if failed_in else _last_failed.recall(device)
    if not names:
        raise ConfigError(f"no case failed in {failed_in}" if failed_in else f"no failure of {device!r} is on record")
    if gone := [name for name in names if by_name(name) is None]:
        listing = printable("\n  ".join([f"This release no longer has {len(gone)} of those cases:", *gone]), "\n")
        if len(gone) == len(names):
            raise ConfigError(listing)
        click.echo(listing, err=True)
    return replace(selection, pool=tuple(names), source=(*given, *([str(failed_in)] if failed_in else [])))


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that a CI job which runs out of time still has its reports."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
