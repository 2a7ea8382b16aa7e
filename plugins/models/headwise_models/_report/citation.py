"""A citation as HTML, with no script: the answer, its sources, and the passages coloured by sentence."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files

import jinja2

from headwise.services import printable
from headwise_models._explaining.citation import Citation, Source
from headwise_models._report.view import AGAINST, FOR


def citation_page(citation: Citation, *, whole: bool, names: Sequence[str] | None = None) -> str:
    """`names` are what the passages are called."""
    top = max(abs(source.relevance) for source in citation.sources) or 1.0

    def shade(source: Source) -> str:
        red, green, blue = FOR if source.relevance >= 0 else AGAINST
        return f"rgb({red} {green} {blue} / {0.6 * abs(source.relevance) / top:.3f})"

    def pieces(index: int) -> Iterator[tuple[str, Source]]:
        """Each sentence, after the spaces that come before it."""
        done = 0
        for source in sorted((s for s in citation.sources if s.passage == index), key=lambda s: s.start):
            yield citation.passages[index][done : source.start], source
            done = source.end

    names = names or [f"passage {index}" for index in range(len(citation.passages))]
    return _template().render(c=citation, whole=whole, names=names, shade=shade, pieces=pieces)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["shown"] = lambda text: printable(text.replace("\r\n", "\n"), keep="\n\t")
    return environment.from_string(files(__package__).joinpath("citation.html").read_text(encoding="utf-8"))
