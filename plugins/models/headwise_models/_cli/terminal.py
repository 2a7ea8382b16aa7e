"""An explanation as coloured text and tables."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import click
import numpy as np

from headwise.services import print_table, printable
from headwise_models._arrays import Floats
from headwise_models._report import sentences
from headwise_models._report.view import ANSWER, Report, colour, largest
from headwise_models._report.wording import percent, unfenced
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.explanation import BaseExplanation, ranked_heads
from headwise_models._results.image import ImageExplanation

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_MOST_ROWS = 12


def print_explanation(evidence: BaseExplanation, extras: Collection[str] = ()) -> None:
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
        if stacks := sentences.stacks(report):
            click.echo(stacks)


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
    account = sentences.account_line(explanation.account).replace("tokens", "patches") if "account" in extras else ""
    _print_summary(console, sentences.headline(explanation), account, sentences.rivals_line(explanation))
    places = [divmod(patch, relevance.shape[1]) for patch in _ranked(relevance.ravel())]
    _print_ranking(("row", "column", "relevance"), [(str(y), str(x), f"{relevance[y, x]:+.4f}") for y, x in places])
    if "heads" in extras:
        _print_heads(explanation)


def _print_text(report: Report, with_account: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    view, line = report.whole, Text()
    for piece, (text, strength) in enumerate(zip(report.texts, view.relevance / report.scale(view), strict=True)):
        line.append(" -> " if piece == report.prompt_pieces else "\n" if piece == report.second_text else "")
        line.append(
            printable(text), _style(strength) + " underline" * (piece >= report.prompt_pieces or piece in report.marked)
        )
        line.append("\n" if "\n" in text else "")
    if (ending := sentences.ending(report.evidence)) is not None:
        line.append(", " if ANSWER in report.origins else " -> ").append(printable(ending), "bold")
    console = Console(soft_wrap=True)
    _echo(console, line)
    click.echo()
    plain = [say(report, view) for say in (sentences.lead, sentences.evidence, sentences.rivals)]
    account = sentences.account_line(view.account) if with_account else ""
    _print_summary(console, *plain, sentences.summary(report, view), account)


def _echo(console: "Console", text: "Text") -> None:
    """Left to write by itself, rich would turn a closed pipe into exit status 1."""
    with console.capture() as captured:
        console.print(text)
    click.echo(captured.get(), nl=False, color=True)


def _print_summary(console: "Console", *lines: str) -> None:
    from rich.text import Text

    click.echo(unfenced("\n".join(filter(None, lines))))
    if console.color_system and not console.no_color:
        _echo(console, Text.assemble((" for ", _style(1)), " ", (" against ", _style(-1))))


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


def _print_heads(e: BaseExplanation | ImageExplanation, report: Report | None = None) -> None:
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
    leaders = [(i, " (answer)" if report.origins[i] == ANSWER else "") for i in _ranked(values)[:3] if values[i]]
    return ", ".join(f"{report.texts[i]!r} {values[i]:{form}}{mark}" for i, mark in leaders)


def _style(strength: float) -> str:
    return "rgb(0,0,0) on rgb({},{},{})".format(*colour(strength))
