"""A citation as HTML, with no script: the answer, its sources, and the passages coloured by sentence."""

from collections.abc import Iterator, Sequence

from headwise_models._report import web
from headwise_models._report.wording import quoted
from headwise_models._results.citation import Citation, Source


def citation_page(citation: Citation, *, whole: bool, names: Sequence[str] | None = None) -> str:
    """`names` are what the passages are called."""
    top = max(abs(source.relevance) for source in citation.sources) or 1.0

    def pieces(index: int) -> Iterator[tuple[str, Source]]:
        """Each sentence, after the spaces that come before it."""
        done = 0
        for source in sorted((s for s in citation.sources if s.passage == index), key=lambda s: s.start):
            yield citation.passages[index][done : source.start], source
            done = source.end

    names = names or [f"passage {index}" for index in range(len(citation.passages))]
    body = web.fragment("citation", None, c=citation, names=names, top=top, pieces=pieces)
    return web.document("citation", f"Sources for {quoted(citation.question)}", body) if whole else body
