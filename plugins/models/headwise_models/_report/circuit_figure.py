"""A circuit as a matplotlib figure: its diagram, beside its faithfulness against its size."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path

from headwise_models._report.diagram import BOX_HEIGHT, BOX_WIDTH, SIDES, Diagram, caption, lead, left_out
from headwise_models._report.figure import GREY, MARGIN, WIDTH, Lettering, Sheet
from headwise_models._report.view import colour
from headwise_models._results.circuit import Circuit

_PIXEL, _TOP, _CURVE = 1 / 116, 1.0, 2.2  # in inches
_DASHES = (0, (3, 1.5))


def circuit_figure(circuit: Circuit) -> Figure:
    drawn, note = Diagram(circuit), f"{caption(circuit)}. {left_out(circuit)}"
    lettering, right = Lettering([note]), MARGIN + drawn.width * _PIXEL + 0.6
    sheet = Sheet(_TOP + max(drawn.height * _PIXEL, _CURVE + 1.7) + MARGIN, lettering)
    note = lettering.shown(note)
    sheet.write(MARGIN, 0.42, lead(circuit), 12)
    sheet.write(MARGIN, 0.68, note, 8 * min(1.0, (WIDTH - 2 * MARGIN) / lettering.width(note, 8)), GREY)
    _draw(sheet.figure.add_axes(sheet.bounds(MARGIN, _TOP, drawn.width * _PIXEL, drawn.height * _PIXEL)), drawn)
    if circuit.faithfulness:
        _plot(sheet.figure.add_axes(sheet.bounds(right, _TOP, WIDTH - MARGIN - right, _CURVE)), circuit)
    key_top = _TOP + (_CURVE + 0.65 if circuit.faithfulness else 0)
    if drawn.links:
        keys = [Line2D([], [], color=shade, linewidth=2.5, label=f"into {name}") for name, shade in SIDES.values()]
        keys.append(Line2D([], [], color="black", linestyle=_DASHES, label="against the metric"))
        corner = sheet.bounds(right - 0.1, key_top - 0.1, 0, 0)[:2]
        sheet.figure.legend(handles=keys, loc="upper left", bbox_to_anchor=corner, frameon=False, fontsize=8)
    else:
        sheet.legend(right, key_top, max(abs(score) for _, score in circuit.parts))
    return sheet.figure


def _draw(axes: Any, drawn: Diagram) -> None:
    axes.set(xlim=(0, drawn.width), ylim=(drawn.height, 0))
    axes.set_axis_off()
    for link in drawn.links:
        style = {"linewidth": link.width * _PIXEL * 72, "linestyle": _DASHES if link.score < 0 else "-"}
        curve = Path(link.points, [Path.MOVETO, *[Path.CURVE4] * 3])
        axes.add_patch(PathPatch(curve, fill=False, edgecolor=SIDES[link.side][1], alpha=0.85, **style))
    for box in drawn.boxes:
        corner, shade = (box.x - BOX_WIDTH / 2, box.y - BOX_HEIGHT / 2), np.array(colour(box.strength)) / 255
        axes.add_patch(Rectangle(corner, BOX_WIDTH, BOX_HEIGHT, facecolor=shade, edgecolor=GREY, linewidth=0.6))
        axes.text(box.x, box.y, box.name, ha="center", va="center_baseline", fontsize=7, color="black")


def _plot(axes: Any, circuit: Circuit) -> None:
    for share in (0, 1):
        axes.axhline(share, color="#cccccc", linewidth=0.8)
    axes.plot(*zip(*sorted(circuit.faithfulness.items()), strict=True), color="#0072B2", marker="o", markersize=4)
    if (count := len(circuit.parts)) in circuit.faithfulness:
        axes.plot(count, circuit.faithfulness[count], "o", markersize=9, fillstyle="none", color="black")
    axes.set_xscale("log")
    sizes = sorted(circuit.faithfulness)
    apart = [size for size, next_size in zip(sizes, [*sizes[1:], np.inf], strict=True) if next_size > 2 * size]
    axes.set_xticks(apart, [f"{size:,}" for size in apart])
    axes.minorticks_off()
    axes.set_xlabel(f"strongest {circuit.scores.of} kept", fontsize=8)
    axes.set_ylabel("faithfulness", fontsize=8)
    axes.tick_params(labelsize=7.5, which="both")
    axes.spines[["top", "right"]].set_visible(False)
