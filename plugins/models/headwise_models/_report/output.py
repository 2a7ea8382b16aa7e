"""Registers each result's page and plot. Each loads only the library that it needs, when it is asked for."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

from headwise_models._report.token_grid import MOST_NODES
from headwise_models._results.circuit import Circuit, Scores
from headwise_models._results.citation import Citation
from headwise_models._results.explanation import BaseExplanation
from headwise_models._results.views import page, plot


@page.register
def _explanation_page(result: BaseExplanation, whole: bool, *, words: bool = False) -> str:
    from headwise_models._report.page import page

    return page(result, whole, words)


@plot.register
def _explanation_plot(result: BaseExplanation, *, words: bool = False) -> bytes:
    from headwise_models._report.figure import figure

    return _png(figure(result, words))


@page.register
def _citation_page(result: Citation, whole: bool, *, names: Sequence[str] | None = None) -> str:
    from headwise_models._report.citation import citation_page

    return citation_page(result, whole, names)


@page.register
def _circuit_page(result: Circuit, whole: bool) -> str:
    from headwise_models._report.circuit_page import circuit_page

    return circuit_page(result, whole)


@plot.register
def _circuit_plot(result: Circuit) -> bytes:
    from headwise_models._report.circuit_figure import circuit_figure

    return _png(circuit_figure(result))


@page.register
def _patching_page(result: Scores, whole: bool, *, top: int = MOST_NODES) -> str:
    from headwise_models._report.circuit_page import patching_page

    return patching_page(result, whole, top)


@plot.register
def _patching_plot(result: Scores, *, top: int = MOST_NODES) -> bytes:
    from headwise_models._report.circuit_figure import patching_figure

    return _png(patching_figure(result, top))


def _png(figure: Any) -> bytes:
    figure.savefig(buffer := BytesIO(), format="png", dpi="figure")
    return buffer.getvalue()
