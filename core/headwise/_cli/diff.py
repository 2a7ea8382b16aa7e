"""`headwise diff`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click

from headwise._cli.output import json_option, print_json, print_table, printable
from headwise._diff import builtin
from headwise._diff.api import Request, compare_sides, record_trace
from headwise._diff.compare import kind_of
from headwise._diff.outcome import DiffOutcome
from headwise._diff.passes import ENDS, PASSES
from headwise._diff.plot import check_plot_name
from headwise._diff.recording import Trace
from headwise._diff.result import Diff, StageDiff
from headwise._errors import ConfigError, MissingFileError

_MOST_ROWS, _MOST_COSTS = 10, 5


@click.command("diff")
@click.argument("a")
@click.argument("b", required=False)
@click.option("--model", metavar="MODEL", help="A hub name or a folder.  [default: built-in modules]")
@click.option("--text", help="The input of a text model.")
@click.option("--image", metavar="FILE", help="The input of an image model.")
@click.option("--case", "cases", multiple=True, metavar="NAME", help=f"Only this one of: {', '.join(builtin.CASES)}.")
@click.option(
    "--pass", "passes", multiple=True, metavar="NAME", help=f"Only forward and this: {', '.join(PASSES[1:])}."
)
@click.option("--tolerance", type=float, help="One limit for every pass.  [default: by dtype and pass]")
@click.option("--explained", type=int, metavar="N", help="Compare relevance at up to N positions.  [default: 16]")
@click.option("--all", "show_all", is_flag=True, help="List every stage.")
@click.option("--plot", metavar="FILE", help="Draw error against depth, as .png, .svg or .pdf.")
@click.option("--save", metavar="FILE", help="Record A alone, as a .safetensors trace that can be a side later.")
@json_option
def diff_command(
    a: str,
    b: str | None,
    cases: tuple[str, ...],
    passes: tuple[str, ...],
    tolerance: float | None,
    explained: int | None,
    show_all: bool,
    plot: str | None,
    save: str | None,
    as_json: bool,
    **source: str | None,
) -> None:
    """Find the first stage at which two backends part.

    A and B are each a device with an optional dtype (numpy, torch:cuda, torch:cuda:bfloat16), or a saved trace.
    With --model, one may be transformers, and the report says what each side predicts at every position.
    --case and --pass may be repeated. The exit status is 1 if a stage is out of tolerance in isolation.
    """
    if (b is None) == (save is None):
        raise ConfigError("give two sides to compare, or one side and --save FILE to record a trace")
    if save is not None and (plot is not None or tolerance is not None or show_all):
        raise ConfigError("--save compares nothing, so it does not go with --plot, --tolerance or --all")
    if plot is not None:
        check_plot_name(plot)
    for path in (save, plot):  # before the long part
        if path is not None and not Path(path).expanduser().parent.is_dir():
            raise MissingFileError(f"cannot write {path}: its folder does not exist")
    sides = [Request().side(given) for given in (a, b) if given is not None]
    request = _request(source, [side for side in sides if isinstance(side, Trace)])
    request.cases, request.passes, request.explained = cases or None, passes or None, explained

    if save is not None:
        trace = record_trace(sides[0], save, request)
        _report_trace(trace, as_json)
        raise SystemExit(bool(trace.failures))
    result = compare_sides(sides[0], sides[1], request, tolerance)
    if as_json:
        print_json(result.to_dict())
    else:
        _report(result, show_all)
    if plot is not None and result.stages:
        result.save_plot(plot)
    raise SystemExit(0 if result.ok else 1)


def _request(source: dict[str, str | None], traces: Sequence[Trace]) -> Request:
    """What is not given comes from a trace."""
    given = {key: source[key] or "" for key in ("model", "text", "image") if source[key] is not None}
    recorded = traces[0].command if traces else {}
    inherited = ("model",) if given.keys() & {"text", "image"} else ("model", "text", "image")
    command = {key: recorded[key] for key in inherited if key in recorded} | given
    if not command:
        return Request()
    if "model" not in command or ("text" in command) == ("image" in command):
        raise ConfigError("--model goes with either --text or --image, and each of those with --model")
    return Request(command["model"], command["text"] if "text" in command else Path(command["image"]), command=command)


def _report_trace(trace: Trace, as_json: bool) -> None:
    side, count = f"{trace.device}:{trace.dtype}", sum(len(recording.stages) for recording in trace.cases.values())
    if as_json:
        print_json({"format_version": 1, "path": trace.path, "side": side, "stages": count, "failures": trace.failures})
        return
    for line in (*trace.failures, f"Saved {count} stages of {side} to {trace.path}"):
        click.echo(printable(line))


def _report(result: Diff, show_all: bool) -> None:
    by_pass = [stages for name in PASSES if (stages := [s for s in result.stages if s.pass_name == name])]
    worst = [(stages, max(stages, key=lambda stage: (stage.error, stage.propagated or 0.0))) for stages in by_pass]
    bad = [stage for stage in result.stages if not stage.ok]
    if listed := result.stages if show_all else bad[:_MOST_ROWS]:
        print_table(
            ("pass", "stage", "array", "propagated", "isolated", "tolerance", ""),
            ((s.pass_name, _name(s), s.part, *_figures(s), "" if s.ok else "DIFFERS") for s in listed),
        )
        click.echo("" if len(listed) >= len(bad) else f"... and {len(bad) - len(listed)} more; --all lists them\n")
    if worst:
        print_table(
            ("pass", "stages", "differ", "propagated", "isolated", "tolerance", "worst stage", "propagated to the end"),
            (
                (
                    stage.pass_name,
                    str(len(stages)),
                    str(sum(not each.ok for each in stages)),
                    *_figures(stage),
                    _name(stage) if stage.error or stage.propagated else "",
                    _figure(
                        max(
                            (s.propagated for s in stages if s.stage in ENDS and s.propagated is not None), default=None
                        )
                    ),
                )
                for stages, stage in worst
            ),
        )
        click.echo()
    if result.outcome is not None:
        _report_outcome(result.outcome)
    failures = result.failures[result.culprit is None : _MOST_ROWS]  # with no culprit, the verdict quotes the first
    for line in (*result.notes, *failures, str(result)):
        click.echo(printable(line))


def _report_outcome(outcome: DiffOutcome) -> None:
    print_table(
        ("position", "token", "A predicts", "B predicts", "KL", "logit gap", "relevance rank corr.", ""),
        (
            (
                str(p.position),
                repr(p.token) if p.token else "",
                repr(p.top_a),
                repr(p.top_b),
                _figure(p.kl),
                f"{p.logit_gap:.3g}",
                "-" if p.rank_correlation is None else f"{p.rank_correlation:.3f}",
                "FLIPS" if p.flipped else "",
            )
            for p in outcome.positions
        ),
    )
    click.echo()
    if not outcome.costs:
        return
    kinds = defaultdict[str, float](float)
    for stage, share in outcome.costs.items():
        kinds[kind_of(stage)] += share
    dearest = (sorted(each.items(), key=lambda item: -item[1])[:_MOST_COSTS] for each in (outcome.costs, kinds))
    rows = [(stage, f"{one:.0%}", kind, f"{many:.0%}") for (stage, one), (kind, many) in zip(*dearest, strict=False)]
    print_table(("costliest stage", "share of KL", "costliest over all layers", "share of KL"), rows)
    click.echo(f"These are first-order estimates. All stages together account for {sum(kinds.values()):.0%}.\n")


def _name(stage: StageDiff) -> str:
    return stage.stage if stage.case in ("module", "model") else f"{stage.case}/{stage.stage}"


def _figures(stage: StageDiff) -> list[str]:
    return [_figure(error) for error in (stage.propagated, stage.isolated, stage.tolerance)]


def _figure(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if error else "0"
