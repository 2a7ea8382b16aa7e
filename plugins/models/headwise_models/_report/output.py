"""What a result's own `save_html`, `save_png` and notebook view call. Each loads only the library that it needs."""

from collections.abc import Sequence

from headwise.services import PathLike, replacing
from headwise_models._circuits.results import Circuit
from headwise_models._explaining.citation import Citation
from headwise_models._explaining.explanation import Evidence
from headwise_models._explaining.image_explanation import ImageExplanation


def save_html(evidence: Evidence, path: PathLike, words: bool) -> None:
    from headwise_models._report.page import page

    with replacing(path) as draft:
        draft.write_bytes(page(evidence, words).encode())


def html(evidence: Evidence) -> str:
    from headwise_models._report.page import fragment

    return fragment(evidence)


def save_png(evidence: Evidence, path: PathLike, words: bool) -> None:
    from headwise_models._report.figure import figure

    with replacing(path) as draft:
        figure(evidence, words).savefig(draft, format="png", dpi="figure")


def save_citation(citation: Citation, path: PathLike, names: Sequence[str] | None = None) -> None:
    from headwise_models._report.citation import citation_page

    with replacing(path) as draft:
        draft.write_bytes(citation_page(citation, whole=True, names=names).encode())


def citation_html(citation: Citation) -> str:
    from headwise_models._report.citation import citation_page

    return citation_page(citation, whole=False)


def png(explanation: ImageExplanation) -> bytes:
    from headwise_models._report.overlay import overlay

    return overlay(explanation)


def save_circuit_html(circuit: Circuit, path: PathLike) -> None:
    from headwise_models._report.circuit_page import circuit_page

    with replacing(path) as draft:
        draft.write_bytes(circuit_page(circuit, whole=True).encode())


def circuit_html(circuit: Circuit) -> str:
    from headwise_models._report.circuit_page import circuit_page

    return circuit_page(circuit, whole=False)


def save_circuit_png(circuit: Circuit, path: PathLike) -> None:
    from headwise_models._report.circuit_figure import circuit_figure

    with replacing(path) as draft:
        circuit_figure(circuit).savefig(draft, format="png", dpi="figure")
