"""A matplotlib figure that is filled from the top down. Lengths are in inches, from the top left corner."""

import os
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D

from headwise._internal.services import printable
from headwise_models._arrays import Floats
from headwise_models._report.view import colour
from headwise_models._report.wording import unfenced

WIDTH, MARGIN, GREY = 9.0, 0.3, "#5c5c5c"
ROOM = WIDTH - 2 * MARGIN
SCALE = LinearSegmentedColormap.from_list("relevance", np.array([colour(-1), colour(0), colour(1)]) / 255, N=255)
Axis = str | Sequence[tuple[int, str]]  # its name, or the position and the text of each entry
_DPI, _MOST_COLUMNS, _MOST_LINES = 120, 300, 6


class Fonts:
    """Finds installed fonts for the characters of some texts. One that no font has is written as its code point."""

    def __init__(self, texts: Iterable[str]) -> None:
        missing, self._families = {c for text in texts for c in printable(unfenced(text))} | set("↵→…"), list[str]()
        for entry in sorted(font_manager.fontManager.ttflist, key=_preference):
            if missing and entry.name not in self._families and (found := _covered(entry, missing)):
                self._families.append(entry.name)
                missing -= found
        if missing:
            warnings.warn(
                f"matplotlib has no font for {''.join(sorted(missing))[:20]!r}, so the plot shows code points; "
                "the HTML page shows every character",
                stacklevel=6,
            )
        self._escapes = {ord(character): f"<U+{ord(character):04X}>" for character in missing}
        self._renderer: RendererBase = RendererAgg(1, 1, _DPI)  # type: ignore[no-untyped-call]

    def shown(self, text: str) -> str:
        return printable(unfenced(text).replace("\n", "↵")).translate(self._escapes)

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


class Sheet:
    """`texts` are all that will be written. `y` is how far down it has been filled."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.fonts, self.y, self._figure = Fonts(texts), 0.2, Figure(dpi=_DPI, facecolor="white")
        self._figure.set_layout_engine("none")
        self._flip, self._places = Affine2D(), dict[Any, tuple[float, ...]]()  # both wait for the final height
        self._inches = self._flip + self._figure.dpi_scale_trans

    def finished(self) -> Figure:
        height = self.y + 0.15
        self._figure.set_size_inches(WIDTH, height)
        self._flip.scale(1, -1).translate(0, height)
        for axes, (x, y, wide, high) in self._places.items():
            axes.set_position((x / WIDTH, 1 - (y + high) / height, wide / WIDTH, high / height))
        return self._figure

    def axes(self, *place: float) -> Any:
        """At x and y, with a width and a height."""
        axes = self._figure.add_axes((0, 0, 1, 1))
        self._places[axes] = place
        return axes

    def write(self, x: float, y: float, text: str, size: float, color: str = "black", **options: Any) -> None:
        style = self.fonts.style(size) | options
        self._figure.text(x, y, self.fonts.shown(text), color=color, transform=self._inches, **style)

    def paragraph(self, text: str, size: float, color: str = "black") -> None:
        """Write it at `y`, in as many lines as it takes."""
        lines = [text := self.fonts.shown(text)]
        while (widest := max(self.fonts.width(line, size) for line in lines)) > ROOM:
            length = int(max(map(len, lines)) * ROOM / widest)
            lines = textwrap.wrap(text, max(length, 10), max_lines=_MOST_LINES, placeholder=" …")
        for line in filter(None, lines):
            self.write(MARGIN, self.y + size / 72, line, size, color)
            self.y += 1.35 * size / 72
        self.y += 0.06 * bool(text)

    def fill(self, x: float, y: float, width: float, height: float, shade: Any) -> None:
        self._figure.add_artist(Rectangle((x, y), width, height, facecolor=shade, linewidth=0, transform=self._inches))

    def legend(self, x: float, y: float, top: float, ends: tuple[str, str], peak: float = 0) -> None:
        """`peak` is the largest value, if that may lie beyond the scale's end."""
        axes = self.axes(x, y, 1.9, 0.08)
        axes.imshow([np.linspace(-1, 1, 255)], cmap=SCALE, aspect="auto")
        axes.set_axis_off()
        self.write(x, y + 0.22, f"-{top:.3g} {ends[0]}", 7.5, GREY)
        self.write(x + 1.9, y + 0.22, f"{ends[1]} +{top:.3g}", 7.5, GREY, ha="right")
        if peak > top:
            self.write(x + 2.0, y + 0.08, f"• beyond it, up to {peak:.3g}", 7.5, GREY)

    def heat_map(self, place: tuple[float, ...], title: str, values: Floats, down: Axis, across: Axis) -> None:
        """A value beyond [-1, 1] gets a dot, and NaN stands for none."""
        axes, (rows, columns), cells = self.axes(*place), values.shape, _strongest(values)
        shades, extent = SCALE.with_extremes(bad="#eeeeee"), (-0.5, columns - 0.5, rows - 0.5, -0.5)
        axes.imshow(
            cells, shades, vmin=-1, vmax=1, aspect="auto", interpolation="nearest", origin="upper", extent=extent
        )
        y, x = np.nonzero(np.abs(cells) > 1)
        axes.plot((x + 0.5) * columns / cells.shape[1] - 0.5, y, "k.", markersize=2, scalex=False, scaley=False)
        self.write(place[0], place[1] - 0.1, title, 9)
        axes.spines[:].set_color("#cccccc")
        axes.tick_params(length=0, labelsize=7.5, labelcolor="black")
        axes.grid(False)
        for axis, labels, rotation, length in ((axes.yaxis, down, 0, place[3]), (axes.xaxis, across, 90, place[2])):
            if isinstance(labels, str):
                axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
                axis.set_label_text(labels, fontsize=8, color=GREY)
            elif len(labels) > length / 0.1:  # no room for the texts
                places = range(0, len(labels), len(labels) // 10)
                axis.set_ticks(places, [str(labels[place][0]) for place in places])
                axis.set_label_text("position", fontsize=8, color=GREY)
            else:
                texts = [self.fonts.shown(text) for _, text in labels]
                axis.set_ticks(range(len(texts)), texts, rotation=rotation, **self.fonts.style(7.5))


def _strongest(values: Floats) -> Floats:
    """Where columns would be thinner than a few pixels, the strongest of each run, so that no peak is lost."""
    edges = np.linspace(0, values.shape[1], min(values.shape[1], _MOST_COLUMNS), endpoint=False).round().astype(int)
    runs = np.split(values, edges[1:], axis=1)
    picks = [np.take_along_axis(run, np.abs(np.nan_to_num(run)).argmax(axis=1)[:, None], axis=1) for run in runs]
    return np.concatenate(picks, axis=1)
