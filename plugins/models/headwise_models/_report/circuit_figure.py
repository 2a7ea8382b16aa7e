"""As matplotlib figures: a circuit's diagram, beside its faithfulness against its size; and scores by token."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path

from headwise_models._report import circuit_sentences as words
from headwise_models._report.diagram import BOX_HEIGHT, BOX_WIDTH, SIDES, Diagram
from headwise_models._report.sheet import GREY, MARGIN, WIDTH, Sheet
from headwise_models._report.token_grid import TokenGrid
from headwise_models._report.view import colour
from headwise_models._results.circuit import Circuit, Scores

_PIXEL, _CURVE = 1 / 116, 2.2  # in inches
_DASHES, _MOST_TOKENS = (0, (3, 1.5)), 80


def circuit_figure(circuit: Circuit) -> Figure:
    drawn, names = Diagram(circuit), [name for name, _ in circuit.parts]
    sheet = _headed(circuit.scores, words.lead(circuit), f"{words.notation(names)} {words.left_out(circuit)}")
    top, right = sheet.y + 0.1, MARGIN + drawn.width * _PIXEL + 0.6
    _draw(sheet.axes(MARGIN, top, drawn.width * _PIXEL, drawn.height * _PIXEL), drawn)
    if circuit.faithfulness:
        _plot(sheet.axes(right, top, WIDTH - MARGIN - right, _CURVE), circuit)
    key_top = top + (_CURVE + 0.65 if circuit.faithfulness else 0)
    if drawn.links:
        keys = [Line2D([], [], color=shade, linewidth=2.5, label=f"into {name}") for name, shade in SIDES.values()]
        keys.append(Line2D([], [], color="black", linestyle=_DASHES, label="negative"))
        (axes := sheet.axes(right - 0.1, key_top - 0.1, 2, 1)).set_axis_off()
        axes.legend(handles=keys, loc="upper left", frameon=False, fontsize=8)
    else:
        sheet.legend(right, key_top, max(abs(score) for _, score in circuit.parts), ("against", "for"))
    sheet.y = max(top + drawn.height * _PIXEL, key_top + 1) + 0.1
    sheet.paragraph(words.enough(circuit) if circuit.faithfulness else "", 8, GREY)
    return sheet.finished()


def patching_figure(scores: Scores, top: int) -> Figure:
    grid = TokenGrid(scores, _MOST_TOKENS, top)
    sheet, are_layers = _headed(scores, grid.lead, grid.note, *grid.labels), scores.of == "layers"
    left = MARGIN + 0.1 + max(sheet.fonts.width(sheet.fonts.shown(label), 7.5) for label in grid.labels)
    place = (left, sheet.y + 0.15, min(WIDTH - MARGIN - left, 0.5 * len(grid.names)), 0.19 * len(grid.labels))
    are_all = are_layers and grid.columns == list(range(len(grid.columns)))
    across = "layer" if are_all else [(index, str(name)) for index, name in enumerate(grid.columns)]
    sheet.heat_map(place, "", grid.values / grid.top, list(zip(grid.positions, grid.labels, strict=True)), across)
    sheet.legend(left, y := place[1] + place[3] + 0.65, grid.top, ("rises", "falls"))
    sheet.y = y + 0.25
    return sheet.finished()


def _headed(scores: Scores, lead: str, note: str, *later: str) -> Sheet:
    """`later` are the other texts that it will bear."""
    task, note = words.task_lines(scores), f"{words.caption(scores)} {words.effect(scores)} {note}"
    sheet = Sheet([lead, *task, note, *later])
    sheet.paragraph(lead, 12)
    for line in task:
        sheet.paragraph(line, 9)
    sheet.paragraph(note, 8, GREY)
    return sheet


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
    axes.set_xticks(apart, [f"{size / 1000:.3g}k" if size >= 1000 else str(size) for size in apart])
    axes.minorticks_off()
    axes.set_xlabel(f"strongest {circuit.scores.of} kept", fontsize=8)
    axes.set_ylabel("faithfulness", fontsize=8)
    axes.tick_params(labelsize=7.5, which="both")
    axes.spines[["top", "right"]].set_visible(False)
