"""An explanation as coloured text and tables."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import click
import numpy as np

from headwise.services import print_table, printable
from headwise_models._explaining.answer import AnswerExplanation
from headwise_models._explaining.explanation import Evidence, Explanation, ranked_heads
from headwise_models._explaining.image_explanation import ImageExplanation
from headwise_models._explaining.scores import Floats
from headwise_models._report.view import Report, account_line, colour, headline, largest, percent

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_MOST_ROWS = 12


def print_explanation(evidence: Evidence, extras: Collection[str] = ()) -> None:
    """`extras` may hold "words", "account", "layers" and "heads"."""
    report = Report(evidence, "words" in extras)
    _print_text(report, "account" in extras)
    _print_strongest(report, "word" if "words" in extras else "token")
    if report.steps:
        _print_steps(report)
    if "layers" in extras:
        _print_layers(report)
    if "heads" in extras or evidence.attention_maps is not None:
        _print_heads(evidence, report)


def print_image_explanation(explanation: ImageExplanation, extras: Collection[str] = ()) -> None:
    """`extras` may hold "account" and "heads"."""
    from rich.console import Console
    from rich.text import Text

    console, relevance = Console(soft_wrap=True), explanation.relevance
    if console.color_system and not console.no_color:
        cells, side = relevance, math.ceil(2 * relevance.shape[1] / console.width)  # side x side patches in a cell
        for axis in (0, 1):
            cells = np.add.reduceat(cells, np.arange(0, cells.shape[axis], side), axis=axis)
        for row in cells / largest(cells):
            _echo(console, Text.assemble(*(("  ", _style(strength)) for strength in row)))
        click.echo()
    account = account_line(explanation.account).replace("tokens", "patches")
    _print_summary(console, headline(explanation), account if "account" in extras else "")
    places = [divmod(patch, relevance.shape[1]) for patch in _ranked(relevance.ravel())]
    _print_ranking(("row", "column"), [(str(row), str(column), relevance[row, column]) for row, column in places])
    if "heads" in extras:
        _print_heads(explanation)


def _print_text(report: Report, with_account: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    view, line = report.whole, Text()
    for piece, (text, strength) in enumerate(zip(report.texts, view.relevance / largest(view.relevance), strict=True)):
        line.append(" -> " if piece == report.prompt_pieces else "")
        line.append(printable(text), _style(strength) + (" underline" if piece >= report.prompt_pieces else ""))
        line.append("\n" if "\n" in text else "")
    if isinstance(report.evidence, Explanation):
        line.append(" -> ").append(printable(report.evidence.prediction), "bold")
    console = Console(soft_wrap=True)
    _echo(console, line)
    click.echo()
    _print_summary(console, view.summary, view.account if with_account else "")


def _echo(console: "Console", text: "Text") -> None:
    """Left to write by itself, rich would turn a closed pipe into exit status 1."""
    with console.capture() as captured:
        console.print(text)
    click.echo(captured.get(), nl=False, color=True)


def _print_summary(console: "Console", *lines: str) -> None:
    from rich.text import Text

    click.echo("\n".join(filter(None, lines)))
    if console.color_system and not console.no_color:
        _echo(console, Text.assemble((" for ", _style(1)), " ", (" against ", _style(-1))))


def _print_strongest(report: Report, noun: str) -> None:
    relevance = report.whole.relevance
    order = [piece for piece in _ranked(relevance) if report.starts[piece] < len(report.evidence.tokens)]
    _print_ranking(("position", noun), [(str(report.starts[i]), repr(report.texts[i]), relevance[i]) for i in order])


def _print_ranking(headings: tuple[str, str], rows: list[tuple[str, str, float]]) -> None:
    click.echo()
    print_table((*headings, "relevance"), ((first, second, f"{v:+.4f}") for first, second, v in rows[:_MOST_ROWS]))
    if len(rows) > _MOST_ROWS:
        click.echo(f"and {len(rows) - _MOST_ROWS} weaker ones; --json lists them all")


def _print_steps(report: Report) -> None:
    answer = report.evidence
    assert isinstance(answer, AnswerExplanation)
    starts = report.starts[report.prompt_pieces :]
    odds = np.multiply.reduceat(answer.probabilities, np.array(starts) - answer.prompt_length)
    rows = zip(starts, report.texts[report.prompt_pieces :], odds.tolist(), report.steps, strict=True)
    click.echo()
    print_table(
        ("position", "answer", "probability", "strongest evidence"),
        ((str(start), repr(text), percent(p), _leaders(report, view.relevance)) for start, text, p, view in rows),
    )


def _print_layers(report: Report) -> None:
    rows = ((str(layer), f"{row.sum():+.4f}", _leaders(report, row)) for layer, row in enumerate(report.whole.layers))
    click.echo()
    print_table(("layer", "relevance", "strongest places"), rows)


def _print_heads(e: Evidence | ImageExplanation, report: Report | None = None) -> None:
    attention, rows = None if report is None else report.attention(report.whole), []
    for layer, head, relevance in ranked_heads(e.head_relevance, e.head_counts)[:_MOST_ROWS]:
        rows.append([str(layer), str(head), f"{relevance:+.4f}"])
        if report is not None and attention is not None:
            weights = attention[layer]
            rows[-1].append("(recurrent)" if weights is None else _leaders(report, weights[head], ".0%"))
    click.echo()
    print_table(("layer", "head", "relevance", *(() if attention is None else ("looks at",))), rows)


def _ranked(values: Floats) -> list[int]:
    return list(np.argsort(-np.abs(values), kind="stable"))


def _leaders(report: Report, values: Floats, form: str = "+.2f") -> str:
    return ", ".join(f"{report.texts[i]!r} {values[i]:{form}}" for i in _ranked(values)[:3] if values[i])


def _style(strength: float) -> str:
    return "rgb(0,0,0) on rgb({},{},{})".format(*colour(strength))
