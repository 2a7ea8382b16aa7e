"""A circuit as HTML: its diagram, where its heads look, and its faithfulness against its size."""

import math
from collections.abc import Mapping
from typing import Any

from headwise_models._report import diagram, web
from headwise_models._results.circuit import Circuit

_LEFT, _RIGHT, _TOP, _BOTTOM = 34, 330, 10, 170  # of the curve's axes, in pixels


def circuit_page(circuit: Circuit, *, whole: bool) -> str:
    data = {"attention": {name: weights.tolist() for name, weights in circuit.attention.items()}}
    curve = _curve(circuit.faithfulness) if circuit.faithfulness else None
    body = web.fragment("circuit", data, c=circuit, drawn=diagram.Diagram(circuit), diagram=diagram, curve=curve)
    return web.document("circuit", f"A circuit in {circuit.scores.model}", body) if whole else body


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
        "shares": [(y(share), f"{share:g}") for share in (0, 0.5, 1)],
    }
