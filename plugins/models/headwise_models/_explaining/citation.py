"""The result of asking which passages an answer used."""

from dataclasses import asdict, dataclass, field
from typing import Any

from headwise.services import PathLike
from headwise_models._explaining.scores import Floats
from headwise_models._explaining.showing import views

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Source:
    """A sentence of a passage: `passages[passage][start:end]`.

    Attributes:
        relevance: the sum over its tokens.
        drop: if it was checked, the fall in log-probability without it.
    """

    passage: int
    start: int
    end: int
    text: str
    relevance: float
    drop: float | None = None


@dataclass(frozen=True)
class CitedSentence:
    """A sentence of the answer, and its strongest sources. Their figures are for this sentence alone."""

    text: str
    sources: list[Source]


@dataclass(frozen=True, kw_only=True, eq=False)
class Citation:
    """What `cite` returns. Relevance ranks well, but its margins do not say how much the answer needs a source.

    Attributes:
        passage_relevance: the relevance of each passage for the whole answer, (passages,).
        sources: every sentence of every passage, with its figures for the whole answer, strongest first.
        sentences: those of the answer.
        drops: None without `check`. Otherwise, by the index of each leading passage, how far the answer's
            log-probability falls when that passage is left out.
    """

    model: str
    question: str
    passages: list[str] = field(repr=False)
    answer: str
    passage_relevance: Floats
    sources: list[Source] = field(repr=False)
    sentences: list[CitedSentence] = field(repr=False)
    drops: dict[int, float] | None

    @property
    def ranking(self) -> list[int]:
        """The passages' indices, strongest first."""
        return sorted(range(len(self.passages)), key=lambda index: -self.passage_relevance[index])

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values, with the version of this format. `drops` has an entry, or None, for each passage."""
        drops = self.drops and [self.drops.get(index) for index in range(len(self.passages))]
        plain = {"passage_relevance": self.passage_relevance.tolist(), "ranking": self.ranking, "drops": drops}
        return {"format_version": FORMAT_VERSION} | asdict(self) | plain

    def save_html(self, path: PathLike) -> None:
        """Write one page that needs no other file and no network, atomically."""
        views().save_citation(self, path)

    def _repr_html_(self) -> str:
        return str(views().citation_html(self))
