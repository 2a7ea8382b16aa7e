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
from headwise._internal.services import json_option, print_json, printable, replacing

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
@click.option(
    "--kernel", "kernels", metavar="NAME", multiple=True, help="Only the cases that call this kernel directly."
)
@click.option("--function", metavar="MODULE:NAME", help="Check this attention function, on DEVICE's arrays (torch's).")
@click.option(
    "--convention",
    type=click.Choice(["headwise", "sdpa", "flash"], case_sensitive=False),
    help="Whose layout, names and causal alignment the function has; by default headwise's.",
)
@click.option("--dtype", "dtypes", metavar="NAME", multiple=True, help="A dtype that the function takes; repeat it.")
@click.option(
    "--time",
    "time_against",
    metavar="[DEVICE]",
    is_flag=False,
    flag_value="",
    help="Time the rows against a second device: by default reference, or for a function DEVICE's own attention.",
)
@click.option("--max-size", type=click.IntRange(1), metavar="N", help="Only the cases with no length or width above N.")
@click.option(
    "--quick", is_flag=True, help="A few hundred cases on few shapes, for a backend that compiles each shape."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Draw other rows from the tables, and run those.")
@click.option("--minutes", type=float, metavar="M", help="Go on drawing rows for so long.")
@click.option("--model", metavar="NAME", help="Replay this checkpoint's kernel calls, on their real activations.")
@click.option("--text", metavar="TEXT", help="The model's prompt.")
@click.option("--image", type=_FILE, help="The model's input, if it takes an image.")
@click.option("--last-failed", "--lf", is_flag=True, help="Only the cases that failed when this device last ran them.")
@click.option("--failed-in", type=_FILE, help="Only the cases that failed in this JSON report.")
@click.option("--until", metavar="NAME", help="Stop after the case of this name.")
@click.option("-x", "--exitfirst", is_flag=True, help="Stop at the first failure.")
@click.option("--shrink", is_flag=True, help="Shrink failed rows of the tables, as --seed, --model and --function do.")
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
    function: str | None,
    convention: str | None,
    dtypes: tuple[str, ...],
    time_against: str | None,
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
    """Check that a backend, or one attention function, computes what the reference does.

    DEVICE is numpy, torch:cuda, your own backend's name and so on; by default HEADWISE_DEVICE, or cpu.
    With --function it says whose arrays the function takes: torch (the default), torch:cuda, jax, numpy or cupy.
    """
    from headwise_conformance import _last_failed, _reports
    from headwise_conformance._runner import Session
    from headwise_conformance._target import Target

    if function is None and (convention or dtypes):
        raise ConfigError(
            "--convention and --dtype go with --function; for a backend, choose a dtype as in -k /float32"
        )
    target = Target(device or ("torch" if function else None), function, convention or "headwise", dtypes)
    named = target.device or os.environ.get("HEADWISE_DEVICE", "").strip() or "cpu"
    asked = f"{function} on {named}" if function else str(named)
    if time_against is not None:
        time_against = time_against or (str(named) if function else "reference")
    choice["timed"] = time_against is not None
    if list_only:
        uncovered = getattr(target.backend(), "uncovered", None) if function else None
        chosen = replace(_selection(asked, **choice), uncovered=uncovered).checked()
        if as_json:
            print_json([{"name": case.name, "size": case.size} for case in chosen])
        else:
            click.echo("\n".join(case.name for case in chosen))
        return
    # The file is opened first, so that a bad path is refused before the run.
    with replacing(junit) if junit else nullcontext() as draft:
        selection = _selection(asked, **choice)
        session = Session(
            target, selection, jobs, exitfirst=exitfirst, shrink=shrink, growth=max_growth, time_against=time_against
        )
        try:
            with redirect_stdout(sys.stderr), _termination_as_interrupt():  # a backend's own prints are not results
                session.run(progress=True)
            report = session.report()
        except KeyboardInterrupt:
            if session.declared is None:
                raise
            report = session.report(interrupted=True)
        words = target._replace(device=target.device or report.device).arguments()
        if draft:
            draft.write_bytes(_reports.as_junit(report, words))
    _last_failed.remember(asked, report)
    if as_json:
        print_json(_reports.as_json(report, words))
    else:
        _reports.print_report(report, words, verbose)
    if report.interrupted is not None:
        click.echo("".join(f"\nUnder way: {name}" for name in report.interrupted), err=True, nl=False)
        raise KeyboardInterrupt
    sys.exit(0 if report.ok else 1)


def _selection(
    device: str,
    patterns: tuple[str, ...],
    exclude: tuple[str, ...],
    kernels: tuple[str, ...],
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
    timed: bool,
) -> "Selection":
    from headwise_conformance import _last_failed, _reports
    from headwise_conformance._replay import Replay
    from headwise_conformance._runner import chosen_seed
    from headwise_conformance._selection import Selection, by_name

    sources = {"--last-failed": last_failed, "--failed-in": failed_in is not None}
    if len(given := [option for option, is_given in sources.items() if is_given]) > 1:
        raise ConfigError(f"{' and '.join(given)} each choose the cases; give one of them")
    if (text is not None) + (image is not None) > (model is not None):
        raise ConfigError("--text or --image, but not both, is the input of --model")
    seed, replay = chosen_seed(seed, minutes), None if model is None else Replay(model, image or text)
    selection = Selection(
        patterns, exclude, max_size, quick, seed, minutes, until=until, kernels=kernels, replay=replay, timed=timed
    )
    if not given:
        return selection
    names = _last_failed.needed(_reports.load_report(failed_in)) if failed_in else _last_failed.recall(device)
    if not names:
        raise ConfigError(f"no case failed in {failed_in}" if failed_in else f"no failure of {device!r} is on record")
    calls = [name for name in names if name.startswith("model/")]
    if calls and replay is None:
        if len(calls) == len(names):
            raise ConfigError("those cases are calls of a checkpoint; give the same --model and input too")
        click.echo(f"{len(calls)} of those cases are calls of a checkpoint, and run only with its --model.", err=True)
    if gone := [name for name in names if name not in calls and by_name(name) is None]:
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
