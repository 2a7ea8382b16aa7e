"""Where a circuit's boxes and edges go, and what is said of it. Lengths are in pixels, from the top left corner."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise_models._report.wording import counted
from headwise_models._results.circuit import Circuit, ends_of, step_of

MOST_DRAWN = 300
BOX_WIDTH, BOX_HEIGHT = 70, 22
_COLUMNS, _COLUMN, _ROW, _ROW_WITH_EDGES, _THICKEST = 8, 80, 30, 52, 6.0
# From the side that an edge enters to its name and its colour (Okabe and Ito's, which suit colour blindness).
SIDES = {
    "q": ("query", "#E69F00"),
    "k": ("key", "#009E73"),
    "v": ("value", "#CC79A7"),
    "": ("MLP or logits", "#8a8a8a"),
}
_PORTS = {"q": -0.3, "k": 0.0, "v": 0.3, "": 0.0}  # so that the sides stay apart in grey too


class Box(NamedTuple):
    """(x, y) is its middle. It has a `score` only if it is itself a part, and `strength` is that over the largest."""

    name: str
    x: float
    y: float
    score: float | None
    strength: float


class Link(NamedTuple):
    """An edge. `points` are those of a cubic Bezier curve, from its writer up to its reader."""

    name: str
    side: str
    score: float
    width: float
    points: list[tuple[float, float]]


class Diagram:
    """A row for each attention layer or MLP that has a part, with the input at the bottom and the logits on top."""

    width = _COLUMNS * _COLUMN

    def __init__(self, circuit: Circuit) -> None:
        scores, is_wired = dict(circuit.parts[:MOST_DRAWN]), circuit.scores.of == "edges"
        top = max(map(abs, scores.values()), default=0.0) or 1.0
        edges = {name: ends_of(name) for name in scores} if is_wired else {}
        names = sorted({end for ends in edges.values() for end in ends[:2]} or scores, key=step_of, reverse=True)
        rows = _rows(names)
        levels = {name: level for level, row in enumerate(rows) for name in row}
        columns = {name: place + (_COLUMNS - len(row)) // 2 for row in rows for place, name in enumerate(row)}
        if edges:
            columns = _untangled(levels, columns, [(*edges[n][:2], 0.3 + abs(scores[n]) / top) for n in edges])
        pitch = _ROW_WITH_EDGES if is_wired else _ROW
        self.height = pitch * (len(rows) - 1) + _ROW
        places = {name: ((columns[name] + 0.5) * _COLUMN, levels[name] * pitch + _ROW / 2) for name in levels}
        self.boxes = [
            Box(n, *places[n], scores.get(n), scores.get(n, 0.0) / top)
            for n in sorted(places, key=lambda n: places[n][::-1])
        ]
        self.links = []
        for name, (writer, reader, side) in reversed(edges.items()):  # the strongest is drawn last
            (x0, y0), (x1, y1) = places[writer], places[reader]
            x1, y0, y1 = x1 + _PORTS[side] * BOX_WIDTH, y0 - BOX_HEIGHT / 2, y1 + BOX_HEIGHT / 2
            points = [(x0, y0), (x0, (2 * y0 + y1) / 3), (x1, (y0 + 2 * y1) / 3), (x1, y1)]
            width = max(0.6, _THICKEST * math.sqrt(abs(scores[name]) / top))
            self.links.append(Link(name, side, scores[name], width, points))


def _rows(names: Sequence[str]) -> list[list[str]]:
    """No edge joins two parts of one step, so a long row may wrap."""
    steps = (sorted(group, key=lambda name: (len(name), name)) for _, group in groupby(names, step_of))
    return [step[start : start + _COLUMNS] for step in steps for start in range(0, len(step), _COLUMNS)]


def _untangled(
    levels: dict[str, int], start: dict[str, int], edges: Sequence[tuple[str, str, float]]
) -> dict[str, int]:
    """Move one box at a time to the column where edges are shortest, and the least of them runs behind boxes."""
    index = {name: place for place, name in enumerate(levels)}
    y, x = np.array(list(levels.values())), np.array([start[name] for name in levels])
    low, high = np.array([(index[writer], index[reader]) for writer, reader, _ in edges]).T
    weights = np.array([weight for *_, weight in edges])
    edge, box = np.nonzero((y[high, None] < y) & (y < y[low, None]))  # each box on a level that an edge passes
    along = (y[low[edge]] - y[box]) / (y[low] - y[high])[edge]
    across = along**2 * (3 - 2 * along)  # how far the curve has moved sideways by then

    def cost(x: NDArray[np.int64]) -> float:
        spans = x[high] - x[low]
        is_behind = np.abs(x[low[edge]] + across * spans[edge] - x[box]) < 0.7
        slopes = np.abs(spans) / (y[low] - y[high])
        return float(weights[edge] @ is_behind + 0.15 * weights @ slopes + 0.01 * np.abs(x - _COLUMNS / 2).sum())

    for moved in np.tile(np.arange(len(x)), 3):
        tries = [np.where((y == y[moved]) & (x == column), x[moved], x) for column in range(_COLUMNS)]
        for column, tried in enumerate(tries):
            tried[moved] = column
        x = min(tries, key=cost)
    return dict(zip(levels, x.tolist(), strict=True))


def lead(circuit: Circuit) -> str:
    scores, count = circuit.scores, len(circuit.parts)
    parts = f"The strongest {count:,} of {counted(len(scores), scores.of.removesuffix('s'))}"
    if (share := circuit.faithfulness.get(count)) is None:
        return parts
    return f"{parts} {'carries' if count == 1 else 'carry'} {share:.0%} of the gap between corrupt and clean"


def caption(circuit: Circuit) -> str:
    scores = circuit.scores
    method = scores.method + (f" in {counted(scores.steps, 'step')}" if scores.steps else "")
    metric = f"the metric is {scores.m_clean:+.3f} clean and {scores.m_corrupt:+.3f} corrupt"
    return f"{scores.model}, {counted(scores.prompts, 'prompt')}, scored by {method}; {metric}"


def left_out(circuit: Circuit) -> str:
    return f"Only the strongest {MOST_DRAWN} are drawn." if len(circuit.parts) > MOST_DRAWN else ""
