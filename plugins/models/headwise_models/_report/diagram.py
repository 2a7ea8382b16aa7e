"""Where a circuit's boxes and edges go. Lengths are in pixels, from the top left corner."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise_models._report.circuit_sentences import MOST_DRAWN
from headwise_models._results.circuit import Circuit, ends_of, step_of

BOX_WIDTH, BOX_HEIGHT = 70, 22
_COLUMN, _ROW, _ROW_WITH_EDGES, _THICKEST = 80, 30, 52, 6.0
_BOWS = (0, -16, 16, -34, 34, -56, 56, -80, 80)  # how far a curve's control points may move sideways
_SCAN = 3  # the distance between the heights at which curves are compared
# From the side that an edge enters to its name and its colour (Okabe and Ito's, which suit colour blindness).
SIDES = {
    "q": ("query", "#E69F00"),
    "k": ("key", "#009E73"),
    "v": ("value", "#CC79A7"),
    "": ("MLP or logits", "#8a8a8a"),
}
_PORTS = {"q": (-0.45, -0.18), "k": (-0.13, 0.13), "v": (0.18, 0.45), "": (-0.44, 0.44)}  # the sides stay apart in grey
_Point = tuple[float, float]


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
    points: list[_Point]


class Diagram:
    """A row for each attention layer or MLP that has a part, with the input at the bottom and the logits on top."""

    def __init__(self, circuit: Circuit, column_count: int = 8) -> None:
        scores, is_wired = dict(circuit.parts[:MOST_DRAWN]), circuit.scores.of == "edges"
        top = max(map(abs, scores.values()), default=0.0) or 1.0
        edges = {name: ends_of(name) for name in scores} if is_wired else {}
        names = sorted({end for ends in edges.values() for end in ends[:2]} or scores, key=step_of, reverse=True)
        rows, self.width = _rows(names, column_count), column_count * _COLUMN
        levels = {name: level for level, row in enumerate(rows) for name in row}
        columns = {name: place + (column_count - len(row)) // 2 for row in rows for place, name in enumerate(row)}
        if edges:
            weighted = [(*edges[name][:2], 0.3 + abs(scores[name]) / top) for name in edges]
            columns = _untangled(levels, columns, weighted, column_count)
        pitch = _ROW_WITH_EDGES if is_wired else _ROW
        self.height = pitch * (len(rows) - 1) + _ROW
        places = {name: ((columns[name] + 0.5) * _COLUMN, levels[name] * pitch + _ROW / 2) for name in levels}
        self.boxes = [
            Box(n, *places[n], scores.get(n), scores.get(n, 0.0) / top)
            for n in sorted(places, key=lambda n: places[n][::-1])
        ]
        self.links, router = list[Link](), _Router(self)
        for name, (writer, reader, side) in edges.items():  # the strongest has the first choice, and is drawn last
            width = max(0.6, _THICKEST * math.sqrt(abs(scores[name]) / top))
            points = router.route(places[writer], places[reader], side, width)
            self.links.insert(0, Link(name, side, scores[name], width, points))


class _Router:
    """Gives each edge the curve that runs least along earlier ones and behind boxes. To cross one costs little."""

    def __init__(self, diagram: Diagram) -> None:
        self._costs = np.zeros((diagram.height // _SCAN + 1, diagram.width))
        self._costs[:, [0, -1]] = 20
        for box in diagram.boxes:
            top, bottom = (round((box.y + side * BOX_HEIGHT / 2) / _SCAN) for side in (-1, 1))
            self._costs[top:bottom, int(box.x - BOX_WIDTH / 2 - 2) : int(box.x + BOX_WIDTH / 2 + 2)] = 0.7

    def route(self, start: _Point, end: _Point, side: str, width: float) -> list[_Point]:
        y0, y1 = start[1] - BOX_HEIGHT / 2, end[1] + BOX_HEIGHT / 2
        rows = np.arange(math.ceil(y1 / _SCAN), math.ceil(y0 / _SCAN))
        t = (y0 - rows * _SCAN) / (y0 - y1)  # the control points divide the height in thirds, so y is linear in t
        ports = [BOX_WIDTH * np.linspace(*_PORTS[each], 5 if each else 13) for each in ("", side)]
        bows = [bow for bow in _BOWS if abs(bow) < 0.6 * (y0 - y1)]
        out, into, bow = (grid.reshape(-1, 1) for grid in np.meshgrid(*ports, bows))
        x0, x1 = start[0] + out, end[0] + into
        xs = (x0 + (x1 - x0) * t**2 * (3 - 2 * t) + 3 * bow * t * (1 - t)).clip(0, self._costs.shape[1] - 1)
        detour = 0.03 * np.abs(bow) + 0.004 * np.abs(x1 - x0) + 0.006 * (np.abs(out) + np.abs(into))
        best = (self._costs[rows, xs.round().astype(int)].sum(axis=1) + detour[:, 0]).argmin()
        away = (
            np.abs(np.arange(self._costs.shape[1]) - xs[best, :, None])
            / np.hypot(1, np.gradient(xs[best]) / _SCAN)[:, None]
        )
        self._costs[rows] += (width + 3 - away).clip(0, 3) * 2 / 3
        x0, x1, bow = x0[best].item(), x1[best].item(), bow[best].item()
        return [(x0, y0), (x0 + bow, (2 * y0 + y1) / 3), (x1 + bow, (y0 + 2 * y1) / 3), (x1, y1)]


def _rows(names: Sequence[str], column_count: int) -> list[list[str]]:
    """No edge joins two parts of one step, so a long row may wrap."""
    steps = (sorted(group, key=lambda name: (len(name), name)) for _, group in groupby(names, step_of))
    return [step[start : start + column_count] for step in steps for start in range(0, len(step), column_count)]


def _untangled(
    levels: dict[str, int], start: dict[str, int], edges: Sequence[tuple[str, str, float]], column_count: int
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
        return float(weights[edge] @ is_behind + 0.15 * weights @ slopes + 0.01 * np.abs(x - column_count / 2).sum())

    for moved in np.tile(np.arange(len(x)), 3):
        tries = [np.where((y == y[moved]) & (x == column), x[moved], x) for column in range(column_count)]
        for column, tried in enumerate(tries):
            tried[moved] = column
        x = min(tries, key=cost)
    return dict(zip(levels, x.tolist(), strict=True))
