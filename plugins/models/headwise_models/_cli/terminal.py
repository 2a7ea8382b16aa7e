"""Explanations and scores by token, as coloured text and tables."""

import math
from collections.abc import Collection, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import click
import numpy as np

from headwise._internal.services import print_table, printable
from headwise_models._arrays import Floats
from headwise_models._report import sentences
from headwise_models._report.media import Medium
from headwise_models._report.token_grid import TokenGrid
from headwise_models._report.view import ANSWER, Report, View, colour, largest
from headwise_models._report.wording import percent, unfenced
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.explanation import BaseExplanation, ranked_heads

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_MOST_ROWS = 12


def print_explanation(evidence: BaseExplanation, extras: Collection[str] = ()) -> None:
    """`extras` may hold "words", "account", "layers" and "heads"."""
    from rich.console import Console
    from rich.text import Text

    report, console = Report(evidence, "words" in extras), Console(soft_wrap=True)
    view, has_colour = report.whole, bool(console.color_system) and not console.no_color
    for medium in report.media if has_colour else ():
        _print_map(console, medium)
    if report.texts:
        _print_text(console, report)
    lines = [say(report, view) for say in (sentences.lead, sentences.evidence, sentences.rivals, sentences.summary)]
    lines += [sentences.account(report, view), sentences.comparison(view)] * ("account" in extras)
    click.echo(unfenced("\n".join(filter(None, [*lines, printable(report.caption)]))))
    if has_colour:
        low, high = sentences.scale_ends(evidence)
        _echo(console, Text.assemble((f" {high} ", _style(1)), " ", (f" {low} ", _style(-1))))
    for medium in report.media:
        _print_places(medium, len(report.media) > 1)
    if report.texts:
        _print_strongest(report, "word" if "words" in extras else "token")
    if report.steps:
        _print_steps(report)
    if "layers" in extras:
        _print_layers(report)
    if "heads" in extras or evidence.attention_maps is not None:
        _print_heads(report)
        if stacks := sentences.stacks(report):
            click.echo(stacks)


def print_token_grid(grid: TokenGrid) -> None:
    """Each cell has its figure, so it can be read without colour. Columns that do not fit go on in a further block."""
    from rich.cells import cell_len, set_cell_size
    from rich.console import Console
    from rich.text import Text

    console, labels = Console(soft_wrap=True), list(map(unfenced, grid.labels))
    digits = min(max(2 - math.floor(math.log10(grid.top)), 0), 6)
    figures = [[f"{value:+.{digits}f}" if value else "0" for value in row] for row in grid.values]
    first, width = max(map(cell_len, labels)), 1 + max(len(str(x)) for x in chain(grid.columns, *figures))
    at_once = max((console.width - first) // width, 1) if console.is_terminal else len(grid.columns)
    for part in (slice(start, start + at_once) for start in range(0, len(grid.columns), at_once)):
        click.echo("\n" + " " * first + "".join(f"{column:>{width}}" for column in grid.columns[part]))
        for label, texts, strengths in zip(labels, figures, grid.values / grid.top, strict=True):
            cells = ((f"{text:>{width}}", _style(x)) for text, x in zip(texts[part], strengths[part], strict=True))
            _echo(console, Text.assemble(set_cell_size(label, first), *cells))


def _print_map(console: "Console", medium: Medium) -> None:
    from rich.text import Text

    cells = np.atleast_2d(medium.relevance)
    side = math.ceil(2 * cells.shape[1] / console.width)  # side x side patches in a cell
    for axis in (0, 1):
        cells = np.add.reduceat(cells, np.arange(0, cells.shape[axis], side), axis=axis)
    for row in cells / largest(cells):
        _echo(console, Text.assemble(*(("  ", _style(strength)) for strength in row)))
    click.echo()


def _print_places(medium: Medium, with_name: bool) -> None:
    values = medium.relevance
    places = (
        map(str, divmod(i, values.shape[-1])) if medium.is_image else [medium.place(i)] for i in range(values.size)
    )
    rows = [(*place, f"{value:+.4f}") for place, value in zip(places, values.flat, strict=True)]
    headings = (*(("row", "column") if medium.is_image else ("time",)), "relevance" + f" of {medium.name}" * with_name)
    _print_ranking(headings, [rows[index] for index in _ranked(values.ravel())])


def _print_text(console: "Console", report: Report) -> None:
    from rich.text import Text

    view, line = report.whole, Text()
    names = dict(zip((0, report.second_text), sentences.text_names(report), strict=False))
    for piece, (text, strength) in enumerate(zip(report.texts, view.relevance / report.scale(view), strict=True)):
        if piece in names:
            line.append("\n" * bool(piece) + f"{names[piece]}: ")
        line.append(" -> " * (piece == report.prompt_pieces))
        is_explained = piece >= report.prompt_pieces or piece in report.marked
        line.append(printable(text), _style(strength) + " underline" * is_explained).append("\n" * ("\n" in text))
    if (ending := sentences.ending(report.evidence)) is not None:
        line.append(", " if ANSWER in report.origins else " -> ").append(printable(ending), "bold")
    _echo(console, line)
    click.echo()


def _echo(console: "Console", text: "Text") -> None:
    """Left to write by itself, rich would turn a closed pipe into exit status 1."""
    with console.capture() as captured:
        console.print(text)
    click.echo(captured.get(), nl=False, color=True)


def _print_strongest(report: Report, noun: str) -> None:
    relevance = report.whole.relevance
    order = [piece for piece in _ranked(relevance) if report.starts[piece] < len(report.evidence.tokens)]
    rows = [(str(report.starts[i]), repr(report.texts[i]), f"{relevance[i]:+.4f}", report.origins[i]) for i in order]
    width = 4 if len({report.origins[i] for i in order}) > 1 else 3
    _print_ranking(("position", noun, "relevance", "from")[:width], [row[:width] for row in rows])


def _print_ranking(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    click.echo()
    print_table(headings, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        click.echo(f"and {len(rows) - _MOST_ROWS} weaker ones; --json lists them all")


def _print_steps(report: Report) -> None:
    def evidence(view: View) -> str:
        maps = zip(report.media, view.maps, strict=True)
        totals = [f"{medium.name} {x.sum():+.2f} (highest {medium.place(int(x.argmax()))})" for medium, x in maps]
        return ", ".join(filter(None, [*totals, _leaders(report, view.relevance)]))

    answer = report.evidence
    assert isinstance(answer, AnswerExplanation)
    starts = report.starts[report.prompt_pieces :]
    odds = np.multiply.reduceat(answer.probabilities, np.array(starts) - answer.prompt_length)
    rows = zip(starts, report.texts[report.prompt_pieces :], odds.tolist(), report.steps, strict=True)
    click.echo()
    print_table(
        ("position", "answer", "probability", "strongest evidence"),
        ((str(start), repr(text), percent(p), evidence(view)) for start, text, p, view in rows),
    )


def _print_layers(report: Report) -> None:
    def strongest(row: Floats) -> str:
        if report.texts:
            return _leaders(report, row)
        return ", ".join(
            f"{divmod(int(i), row.shape[1])} {row.flat[i]:+.2f}" for i in _ranked(row.ravel())[:3] if row.flat[i]
        )

    layers = report.whole.layers if report.texts else report.evidence.layer_relevance
    rows = ((str(layer), f"{row.sum():+.4f}", strongest(row)) for layer, row in enumerate(layers))
    click.echo()
    print_table(("layer", "relevance", "strongest places"), rows)


def _print_heads(report: Report) -> None:
    e, attention, rows = report.evidence, report.attention(report.whole), []
    for layer, head, relevance in ranked_heads(e.head_relevance, e.head_counts)[:_MOST_ROWS]:
        rows.append([str(layer), str(head), f"{relevance:+.4f}"])
        if attention is not None:
            weights = attention[layer]
            rows[-1].append("(recurrent)" if weights is None else _leaders(report, weights[head], ".0%"))
    click.echo()
    print_table(("layer", "head", "relevance", *(() if attention is None else ("looks at",))), rows)


def _ranked(values: Floats) -> list[int]:
    return list(np.argsort(-np.abs(values), kind="stable"))


def _leaders(report: Report, values: Floats, form: str = "+.2f") -> str:
    leaders = [(i, " (answer)" if report.origins[i] == ANSWER else "") for i in _ranked(values)[:3] if values[i]]
    return ", ".join(f"{report.texts[i]!r} {values[i]:{form}}{mark}" for i, mark in leaders)


def _style(strength: float) -> str:
    return "rgb(0,0,0) on rgb({},{},{})".format(*colour(strength))
