"""An explanation as a matplotlib figure. Lengths are in inches, from the top left corner."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from headwise.services import printable
from headwise_models._arrays import Floats
from headwise_models._report import sentences
from headwise_models._report.view import ANSWER, Report, colour, largest
from headwise_models._report.wording import unfenced
from headwise_models._results.explanation import BaseExplanation

WIDTH, MARGIN, _LINE, _DPI = 9.0, 0.3, 0.27, 120
_MOST_LINES, _MOST_LABELS, _MOST_COLUMNS, _LONGEST_LABEL = 100, 48, 300, 14
GREY = "#5c5c5c"
_Axis = str | list[tuple[int, str]]  # its name, or the position and the text of each entry
SCALE = LinearSegmentedColormap.from_list("relevance", np.array([colour(-1), colour(0), colour(1)]) / 255, N=255)


class Lettering:
    """Finds installed fonts for the characters of some texts. One that no font has is written as its code point."""

    def __init__(self, texts: Iterable[str]) -> None:
        missing, self._families = {c for text in texts for c in printable(text)} | set("↵→…"), list[str]()
        for entry in sorted(font_manager.fontManager.ttflist, key=_preference):
            if missing and entry.name not in self._families and (found := _covered(entry, missing)):
                self._families.append(entry.name)
                missing -= found
        if missing:
            warnings.warn(
                f"matplotlib has no font for {''.join(sorted(missing))[:20]!r}, so the picture shows code points; "
                "the HTML page shows every character",
                stacklevel=4,
            )
        self._escapes = {ord(character): f"<U+{ord(character):04X}>" for character in missing}
        self._renderer: RendererBase = RendererAgg(1, 1, _DPI)  # type: ignore[no-untyped-call]

    def shown(self, text: str) -> str:
        return printable(text.replace("\n", "↵")).translate(self._escapes)

    def style(self, size: float) -> dict[str, Any]:
        """Keywords for any text, under which a dollar sign is a dollar sign."""
        return {"fontfamily": self._families, "fontsize": size, "parse_math": False, "usetex": False}

    def width(self, text: str, size: float) -> float:
        font = font_manager.FontProperties(family=self._families, size=size)
        wrapped, bars = (self._renderer.get_text_width_height_descent(s, font, False)[0] for s in (f"|{text}|", "||"))
        return float(wrapped - bars) / _DPI  # spaces at the ends count only between other characters


def _preference(entry: font_manager.FontEntry) -> tuple[bool, bool, bool, str]:
    plain = (entry.style, entry.weight) == ("normal", 400)
    return not plain, entry.name != "DejaVu Sans", "Sans" not in entry.name, entry.name


def _covered(entry: font_manager.FontEntry, characters: set[str]) -> set[str]:
    # The one draws a placeholder for everything, and matplotlib's list of fonts outlives their files.
    if "Last Resort" in entry.name or not os.path.isfile(entry.fname):
        return set()
    font = font_manager.get_font(entry.fname)
    return {character for character in characters if font.get_char_index(ord(character))}


class _Box(NamedTuple):
    piece: int
    text: str
    line: int
    x: float
    width: float


def figure(evidence: BaseExplanation, words: bool) -> Figure:
    report = Report(evidence, words)
    view, texts = report.whole, list(report.texts)
    if (ending := sentences.ending(evidence)) is not None:
        texts.append(f", {ending}" if ANSWER in report.origins else f" → {ending}")
    lead = unfenced(sentences.lead(report, view))
    lettering = Lettering([*texts, lead, report.caption])
    boxes = _flow(texts, lettering)
    first_line = max(0, boxes[-1].line + 1 - _MOST_LINES)
    boxes = [box._replace(line=box.line - first_line) for box in boxes if box.line >= first_line]

    text_top = 1.25
    maps_top = text_top + (boxes[-1].line + 1) * _LINE + 0.55
    maps_height = min(max(0.085 * len(view.heads), 1.5), 4.0)
    matrix_top = maps_top + (maps_height + 1.4 if evidence.head_counts else 0.1)
    matrix_height = min(0.17 * len(report.steps), 0.17 * _MOST_LABELS)
    height = matrix_top + matrix_height + 1.1 if report.steps else matrix_top - 0.35
    sheet = Sheet(height, lettering)

    left_out = f"; only the last {_MOST_LINES} lines of text are shown" if first_line else ""
    sheet.write(MARGIN, 0.3, lettering.shown(report.caption) + left_out, 8, color=GREY)
    lead = lettering.shown(lead)
    sheet.write(MARGIN, 0.58, lead, 12 * min(1.0, (WIDTH - 2 * MARGIN) / lettering.width(lead, 12)))
    sheet.write(MARGIN, 0.86, sentences.account_line(view.account), 9, color=GREY)
    top = report.scale(view)
    if largest(view.relevance) > top:
        sheet.write(MARGIN, 1.04, f"beyond the colour scale, values reach {largest(view.relevance):.3g}", 7.5, GREY)
    sheet.legend(WIDTH - MARGIN - 1.9, 0.8, top)
    for box in boxes:
        x, y = MARGIN + box.x, text_top + box.line * _LINE
        if box.piece < len(report.texts):
            sheet.fill(x, y, box.width, _LINE - 0.04, SCALE(0.5 + view.relevance[box.piece] / top / 2))
        if report.prompt_pieces <= box.piece < len(report.texts):
            sheet.fill(x + 0.01, y + _LINE - 0.05, box.width - 0.02, 0.015, "black")
        sheet.write(x, y + 0.16, box.text, 11)

    labels = [(start, lettering.shown(text)) for start, text in zip(report.starts, report.texts, strict=True)]
    if evidence.head_counts:
        _draw_maps(sheet, report, labels, maps_top, maps_height)
    if report.steps:
        matrix = np.array([np.where(np.arange(len(labels)) < v.seen, v.relevance, np.nan) for v in report.steps])
        place = (1.3, matrix_top, WIDTH - MARGIN - 1.3, matrix_height)
        title = "Evidence for each part of the answer, each on its own scale"
        sheet.heat_map(place, title, _by_row(matrix), labels[report.prompt_pieces :], labels)
    return sheet.figure


def _draw_maps(sheet: "Sheet", report: Report, labels: _Axis, top: float, height: float) -> None:
    view, counts = report.whole, np.array(report.evidence.head_counts)
    heads = np.where(np.arange(view.heads.shape[1]) < counts[:, None], view.heads, np.nan)
    sheet.heat_map((0.8, top, 2.2, height), "Heads", heads / largest(view.heads), "layer", "head")
    sheet.legend(0.95, top + height + 0.6, largest(view.heads))
    place = (3.7, top, WIDTH - MARGIN - 3.7, height)
    sheet.heat_map(place, "Layers, each on its own scale", _by_row(view.layers), "layer", labels)


def _flow(texts: Sequence[str], lettering: Lettering) -> list[_Box]:
    """Lay pieces out in lines. One that is too long for a line is cut into several boxes."""
    boxes, line, x, room = list[_Box](), 0, 0.0, WIDTH - 2 * MARGIN
    for piece, text in enumerate(texts):
        for part in text.replace("\n", "↵\n").split("\n") if text else ():
            shown = lettering.shown(part)
            for start in range(0, len(shown), 40):
                width = lettering.width(shown[start : start + 40], 11)
                if x + width > room - (1.0 if part.startswith(" ") and x > room - 1.0 else 0):  # break between words
                    line, x = line + 1, 0.0
                boxes.append(_Box(piece, shown[start : start + 40], line, x, width))
                x += width
            if "\n" in text and part.endswith("↵"):
                line, x = line + 1, 0.0
    return boxes or [_Box(0, "", 0, 0.0, 0.0)]


def _by_row(values: Floats) -> Floats:
    return np.array([row / largest(np.nan_to_num(row)) for row in values])


def _strongest(values: Floats) -> Floats:
    """Where columns would be thinner than a few pixels, the strongest of each run, so that no peak is lost."""
    edges = np.linspace(0, values.shape[1], min(values.shape[1], _MOST_COLUMNS), endpoint=False).round().astype(int)
    runs = np.split(values, edges[1:], axis=1)
    picks = [np.take_along_axis(run, np.abs(np.nan_to_num(run)).argmax(axis=1)[:, None], axis=1) for run in runs]
    return np.concatenate(picks, axis=1)


class Sheet:
    def __init__(self, height: float, lettering: Lettering) -> None:
        self.figure = Figure((WIDTH, height), dpi=_DPI, facecolor="white")
        self.figure.set_layout_engine("none")
        self._height, self._lettering = height, lettering

    def write(self, x: float, y: float, text: str, size: float, color: str = "black", **options: Any) -> None:
        self.figure.text(x / WIDTH, 1 - y / self._height, text, color=color, **self._lettering.style(size), **options)

    def fill(self, x: float, y: float, width: float, height: float, shade: Any) -> None:
        left, bottom, wide, high = self.bounds(x, y, width, height)
        self.figure.add_artist(Rectangle((left, bottom), wide, high, facecolor=shade, linewidth=0))

    def legend(self, x: float, y: float, top: float) -> None:
        axes = self.figure.add_axes(self.bounds(x, y, 1.9, 0.08))
        axes.imshow([np.linspace(-1, 1, 255)], cmap=SCALE, aspect="auto")
        axes.set_axis_off()
        self.write(x, y + 0.22, f"-{top:.3g} against", 7.5, GREY)
        self.write(x + 1.9, y + 0.22, f"for +{top:.3g}", 7.5, GREY, ha="right")

    def heat_map(self, place: tuple[float, ...], title: str, values: Floats, down: _Axis, across: _Axis) -> None:
        """`values` lie in [-1, 1], or are NaN where there is none."""
        axes, (rows, columns) = self.figure.add_axes(self.bounds(*place)), values.shape
        axes.imshow(
            _strongest(values),
            cmap=SCALE.with_extremes(bad="#eeeeee"),
            vmin=-1,
            vmax=1,
            aspect="auto",
            interpolation="nearest",
            origin="upper",
            extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        )
        self.write(place[0], place[1] - 0.1, title, 9)
        axes.spines[:].set_color("#cccccc")
        axes.tick_params(length=0, labelsize=7.5, labelcolor="black")
        axes.grid(False)
        for axis, labels, turn, length in ((axes.yaxis, down, 0, place[3]), (axes.xaxis, across, 90, place[2])):
            if isinstance(labels, str):
                axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
                axis.set_label_text(labels, fontsize=8, color=GREY)
            elif len(labels) > length / 0.1:  # no room for the texts
                places = range(0, len(labels), len(labels) // 10)
                axis.set_ticks(places, [str(labels[place][0]) for place in places])
                axis.set_label_text("position", fontsize=8, color=GREY)
            else:
                short = [s if len(s) <= _LONGEST_LABEL else f"{s[: _LONGEST_LABEL - 1]}…" for _, s in labels]
                axis.set_ticks(range(len(short)), short, rotation=turn, **self._lettering.style(7.5))

    def bounds(self, x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
        return x / WIDTH, 1 - (y + height) / self._height, width / WIDTH, height / self._height
