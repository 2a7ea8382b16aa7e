"""The result of asking which passages an answer used."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from headwise_models._arrays import Floats
from headwise_models._results.codec import Result
from headwise_models._results.views import HasPage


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
    """A sentence of the answer, and its strongest sources. All figures are for this sentence alone."""

    text: str
    sources: list[Source]
    log_probability: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Citation(Result, HasPage):
    """What `cite` returns. Relevance ranks well, but its margins do not say how much the answer needs a source.

    Attributes:
        question: empty if the user's own prompt was cited as it stands.
        passage_relevance: the relevance of each passage for the whole answer, (passages,).
        sources: every sentence of every passage, with its figures for the whole answer, strongest first.
        sentences: those of the answer.
        drops: None without `check`. Otherwise, by the index of each leading passage, how far the answer's
            log-probability falls when that passage is left out.
        log_probability: the answer's, with every passage.
    """

    model: str
    question: str
    passages: list[str] = field(repr=False)
    answer: str
    passage_relevance: Floats
    sources: list[Source] = field(repr=False)
    sentences: list[CitedSentence] = field(repr=False)
    drops: dict[int, float] | None
    log_probability: float | None = None

    _noun: ClassVar[str] = "a citation"
    _marks: ClassVar[tuple[str, ...]] = ("passage_relevance",)

    @property
    def ranking(self) -> list[int]:
        """The passages' indices, strongest first."""
        return sorted(range(len(self.passages)), key=lambda index: -self.passage_relevance[index])

    def _to_stored(self) -> dict[str, Any]:
        """`drops` has an entry, or None, for each passage."""
        drops = self.drops and [self.drops.get(index) for index in range(len(self.passages))]
        return super()._to_stored() | {"ranking": self.ranking, "drops": drops}

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> dict[str, Any]:
        drops = stored["drops"] and {index: drop for index, drop in enumerate(stored["drops"]) if drop is not None}
        return stored | {"drops": drops}
