"""As HTML: a circuit, with where its heads look and its faithfulness against its size; and scores by token."""

import math
from collections.abc import Mapping
from typing import Any

from headwise_models._report import circuit_sentences as words
from headwise_models._report import web
from headwise_models._report.diagram import BOX_HEIGHT, BOX_WIDTH, SIDES, Diagram
from headwise_models._report.token_grid import TokenGrid
from headwise_models._results.circuit import Circuit, Scores

_LEFT, _RIGHT, _TOP, _BOTTOM = 34, 330, 10, 170  # of the curve's axes, in pixels
_COLUMNS_ON_A_PHONE, _MOST_TOKENS = 5, 300


def circuit_page(circuit: Circuit, whole: bool) -> str:
    drawn = Diagram(circuit)
    wide, narrow = _layout(drawn), _layout(Diagram(circuit, _COLUMNS_ON_A_PHONE))
    attention = {name: weights.tolist() for name, weights in circuit.attention.items()}
    body = web.fragment(
        "circuit",
        {"attention": attention, "wide": wide, "narrow": narrow},
        c=circuit,
        words=words,
        drawn=drawn,
        layout=wide,
        box_size=(BOX_WIDTH, BOX_HEIGHT),
        sides=SIDES,
        curve=_curve(circuit.faithfulness) if circuit.faithfulness else None,
    )
    return web.document("circuit", f"A circuit in {circuit.scores.model}", body) if whole else body


def patching_page(scores: Scores, whole: bool, top: int) -> str:
    grid = TokenGrid(scores, _MOST_TOKENS, top)
    body = web.fragment("patching", {}, g=grid, rows=list(zip(grid.labels, grid.values, strict=True)), words=words)
    return web.document("patching", f"Patching by token in {scores.model}", body) if whole else body


def _layout(drawn: Diagram) -> dict[str, Any]:
    """Attributes of the SVG. Boxes are cut out of the edges, since no colour of paper is known to cover them with."""
    corners = {box.name: f"{box.x - BOX_WIDTH / 2:g} {box.y - BOX_HEIGHT / 2:g}" for box in drawn.boxes}
    holes = "".join(f"M{corner}h{BOX_WIDTH}v{BOX_HEIGHT}h-{BOX_WIDTH}Z" for corner in corners.values())
    points = {link.name: [f"{x:.1f} {y:.1f}" for x, y in link.points] for link in drawn.links}
    return {
        "viewBox": f"0 0 {drawn.width} {drawn.height}",
        "clip": f"path(evenodd, 'M0 0H{drawn.width}V{drawn.height}H0Z{holes}') view-box",
        "boxes": {name: f"translate({corner})" for name, corner in corners.items()},
        "links": {name: f"M{first}C{' '.join(rest)}" for name, (first, *rest) in points.items()},
    }


def _curve(faithfulness: Mapping[int, float]) -> dict[str, Any]:
    """Sizes are on a logarithmic axis. The other shows 0 and 1 at least."""
    sizes, shares = sorted(faithfulness), [0.0, 1.0, *faithfulness.values()]
    first, last = math.floor(math.log10(sizes[0])), math.floor(math.log10(sizes[-1]))
    span = max(math.log10(sizes[-1]) - first, 0.1)

    def x(size: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log10(size) - first) / span, 1)

    def y(share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (share - min(shares)) / (max(shares) - min(shares)), 1)

    return {
        "box": (_LEFT, _RIGHT, _TOP, _BOTTOM),
        "points": [(x(size), y(faithfulness[size]), size, faithfulness[size]) for size in sizes],
        "sizes": [(x(10**power), f"{10**power:,}") for power in range(first, last + 1)],
        "shares": [(y(share), f"{share:g}") for share in (0, words.ENOUGH, 1)],
    }
