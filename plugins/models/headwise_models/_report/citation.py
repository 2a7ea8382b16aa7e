"""A citation in words, and as HTML with no script: the answer, its sources, and the passages coloured by sentence."""

import math
from collections.abc import Iterator, Sequence

from headwise import ConfigError
from headwise._internal.services import printable
from headwise_models._report.wording import isolated, percent, quoted
from headwise_models._results.citation import Citation, CitedSentence, Source

_LEAST_PROBABILITY = 1e-6  # below it, a ratio says more than two probabilities do


def passage_names(citation: Citation, names: Sequence[str] | None) -> list[str]:
    if names is not None and (isinstance(names, str) or len(names) != len(citation.passages)):
        raise ConfigError(f"names must have one for each of the {len(citation.passages)} passages, got {names!r:.100}")
    return [f"passage {index}" for index in range(len(citation.passages))] if names is None else list(map(str, names))


def lead(citation: Citation, names: Sequence[str]) -> str:
    first = citation.ranking[0]
    if citation.passage_relevance[first] <= 0:
        return "No passage supports the answer."
    is_needless = bool((citation.drops or {}).get(first, 1) <= 0)
    return f"The answer draws most on {isolated(printable(names[first]))}{', but does not need it' * is_needless}."


def no_support(sentence: CitedSentence) -> str:
    is_supported = any(source.relevance > 0 for source in sentence.sources)
    return "" if is_supported else "No sentence of the passages supports this. The one that counts least against it:"


def change(log_probability: float | None, drop: float) -> str:
    """What a removal does to a probability. Stored citations may lack `log_probability`."""
    if log_probability is not None and log_probability > math.log(_LEAST_PROBABILITY):
        before, after = (percent(math.exp(min(log, 0))) for log in (log_probability, log_probability - drop))
        return (
            f"stays at {before}" if before == after else f"{'falls' if drop > 0 else 'rises'} from {before} to {after}"
        )
    digits = abs(drop) / math.log(10)
    factor = f"10^{digits:.0f}" if digits > 9 else f"{10**digits:,.{2 if digits < 1 else 0}f}"
    return f"{'falls' if drop > 0 else 'rises'} by a factor of {factor}"


def citation_page(citation: Citation, whole: bool, names: Sequence[str] | None) -> str:
    """`names` are what the passages are called."""
    from headwise_models._report import web

    def pieces(index: int) -> Iterator[tuple[str, Source]]:
        """Each sentence, after the spaces that come before it."""
        done = 0
        for source in sorted((s for s in citation.sources if s.passage == index), key=lambda s: s.start):
            yield citation.passages[index][done : source.start], source
            done = source.end

    names, top = passage_names(citation, names), max((abs(s.relevance) for s in citation.sources), default=0) or 1.0
    body = web.fragment(
        "citation",
        None,
        c=citation,
        names=names,
        top=top,
        pieces=pieces,
        lead=lead(citation, names),
        change=change,
        no_support=no_support,
    )
    title = f"Sources for {quoted(citation.question or citation.answer)}"
    return web.document("citation", title, body) if whole else body
