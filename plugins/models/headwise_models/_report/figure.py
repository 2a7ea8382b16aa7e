"""An explanation as a matplotlib figure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from headwise_models._report import sentences
from headwise_models._report.media_figure import draw_media
from headwise_models._report.sheet import GREY, MARGIN, ROOM, SCALE, WIDTH, Axis, Fonts, Sheet
from headwise_models._report.view import ANSWER, Report, largest
from headwise_models._results.explanation import BaseExplanation

_LINE, _MOST_LINES, _MOST_LABELS, _LONGEST_LABEL = 0.27, 100, 48, 14


class _Box(NamedTuple):
    piece: int | None  # None for our own words
    text: str
    line: int
    x: float
    width: float


def figure(evidence: BaseExplanation, words: bool) -> Figure:
    report = Report(evidence, words)
    view, ending = report.whole, sentences.ending(evidence)
    lead, ends = sentences.lead(report, view), sentences.scale_ends(evidence)
    sheet = Sheet([*report.texts, lead, report.caption, ending or ""])
    sheet.paragraph(report.caption, 8, GREY)
    sheet.paragraph(lead, 12)
    sheet.paragraph(sentences.account(report, view), 9, GREY)
    draw_media(sheet, report.media, ends)
    if not report.texts:
        return sheet.finished()
    _draw_text(sheet, report, ending, ends)
    short = (text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…" for text in report.texts)
    labels = list(zip(report.starts, short, strict=True))
    if view.layers.size:
        _draw_maps(sheet, report, labels, ends)
    if report.steps:
        rows = [
            np.where(np.arange(len(labels)) < v.seen, v.relevance / largest(v.relevance), np.nan) for v in report.steps
        ]
        place = (1.3, sheet.y + 0.3, WIDTH - MARGIN - 1.3, 0.17 * min(len(rows), _MOST_LABELS))
        title = "Evidence in the text for each part of the answer, each on its own scale"
        sheet.heat_map(place, title, np.array(rows), labels[report.prompt_pieces :], labels)
        sheet.y += place[3] + 1.2
    return sheet.finished()


def _draw_text(sheet: Sheet, report: Report, ending: str | None, ends: tuple[str, str]) -> None:
    texts: list[tuple[int | None, str]] = list(enumerate(report.texts))
    for start, name in zip((report.second_text or 0, 0), sentences.text_names(report)[::-1], strict=False):
        texts.insert(start, (None, f"{name}: "))
    if ending is not None:
        texts.append((None, f", {ending}" if ANSWER in report.origins else f" → {ending}"))
    boxes, relevance, top = _flow(texts, sheet.fonts), report.whole.relevance, report.scale(report.whole)
    if first_line := max(0, boxes[-1].line + 1 - _MOST_LINES):
        sheet.paragraph(f"Of the text, only the last {_MOST_LINES} lines are shown.", 8, GREY)
    for box in (box for box in boxes if box.line >= first_line):
        x, y = MARGIN + box.x, sheet.y + 0.1 + (box.line - first_line) * _LINE
        if box.piece is not None:
            sheet.fill(x, y, box.width, _LINE - 0.04, SCALE(0.5 + relevance[box.piece] / top / 2))
            if box.piece >= report.prompt_pieces or box.piece in report.marked:
                sheet.fill(x + 0.01, y + _LINE - 0.05, box.width - 0.02, 0.015, "black")
            if abs(relevance[box.piece]) > top:
                sheet.fill(x + box.width / 2 - 0.015, y, 0.03, 0.03, "black")
        sheet.write(x, y + 0.16, box.text, 11, GREY if box.piece is None and box.text.endswith(": ") else "black")
    sheet.y += (boxes[-1].line + 1 - first_line) * _LINE + 0.2
    sheet.legend(MARGIN, sheet.y, top, ends, largest(relevance))
    sheet.y += 0.35


def _draw_maps(sheet: Sheet, report: Report, labels: Axis, ends: tuple[str, str]) -> None:
    view, counts, y = report.whole, np.array(report.evidence.head_counts), sheet.y + 0.3
    height, top = min(max(0.085 * len(view.layers), 1.5), 4.0), report.layer_scale(view)
    if view.heads.size:
        heads = np.where(np.arange(view.heads.shape[1]) < counts[:, None], view.heads, np.nan)
        sheet.heat_map((0.8, y, 2.2, height), "Heads", heads / largest(view.heads), "layer", "head")
        sheet.legend(0.8, y + height + 1.0, largest(view.heads), ends)
    sheet.heat_map((3.7, y, WIDTH - MARGIN - 3.7, height), "Layers", view.layers / top, "layer", labels)
    sheet.legend(3.7, y + height + 1.0, top, ends, largest(view.layers))
    sheet.y = y + height + 1.3


def _flow(texts: Sequence[tuple[int | None, str]], fonts: Fonts) -> list[_Box]:
    """Lay pieces out in lines. One that is too long for a line is cut into several boxes."""
    boxes, line, x = list[_Box](), 0, 0.0
    for piece, text in texts:
        if piece is None and text.endswith(": ") and x:  # the name of the second text
            line, x = line + 1, 0.0
        for part in text.replace("\n", "↵\n").split("\n") if text else ():
            shown = fonts.shown(part)
            for start in range(0, len(shown), 40):
                width = fonts.width(shown[start : start + 40], 11)
                if x + width > ROOM - (1.0 if part.startswith(" ") and x > ROOM - 1.0 else 0):  # break between words
                    line, x = line + 1, 0.0
                boxes.append(_Box(piece, shown[start : start + 40], line, x, width))
                x += width
            if "\n" in text and part.endswith("↵"):
                line, x = line + 1, 0.0
    return boxes or [_Box(0, "", 0, 0.0, 0.0)]
