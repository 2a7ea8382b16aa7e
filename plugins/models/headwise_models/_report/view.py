"""What the terminal, the page and the figure all show: pieces of text, their values and their colours."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from headwise_models._arrays import Floats
from headwise_models._report.media import media_of
from headwise_models._report.wording import listed
from headwise_models._results.answer import AnswerExplanation, stacked
from headwise_models._results.explanation import Account, BaseExplanation
from headwise_models._text.words import character_starts, joined, word_starts

FOR, AGAINST = (214, 96, 77), (67, 147, 195)  # red and blue stay apart under every common colour blindness
PROMPT, TEMPLATE, ANSWER = "prompt", "template", "answer"
NAMED_EDITS = 6
_RULE_NAMES = {"attnlrp": "AttnLRP", "cplrp": "CP-LRP"}
_NAMED_WORDS = 3
_WORTH_NAMING = 0.1  # of the strongest word's relevance


def colour(strength: float) -> tuple[int, ...]:
    """From white at 0, to `FOR` at 1 and `AGAINST` at -1, where it stays."""
    share = min(abs(strength), 1)
    return tuple(round(255 + (channel - 255) * share) for channel in (FOR if strength >= 0 else AGAINST))


def largest(values: Floats) -> float:
    """The end of a colour scale."""
    return float(np.abs(values).max(initial=0)) or 1.0


class Word(NamedTuple):
    text: str
    relevance: float
    piece: int  # its first


def leading(ranked: Sequence[Word]) -> tuple[list[Word], list[Word]]:
    """The few that count most for, and against."""
    least = _WORTH_NAMING * max((abs(word.relevance) for word in ranked), default=0)
    first, last = ranked[:_NAMED_WORDS], ranked[::-1][:_NAMED_WORDS]
    return [word for word in first if word.relevance > least], [word for word in last if word.relevance < -least]


@dataclass(frozen=True)
class View:
    """The evidence for one thing: a prediction, a whole answer, or a part of an answer. P counts pieces."""

    relevance: Floats  # (P,)
    layers: Floats  # (layers, P)
    heads: Floats  # (layers, heads)
    maps: list[Floats]  # one for each of the report's media
    account: Account
    query_tokens: Sequence[int]  # the tokens whose attention made the prediction
    pieces: range  # those that are explained; for a prediction there are none, and it starts at P
    seen: int  # the pieces from this one on came too late to count
    part: slice | None = None  # for a part of an answer, its tokens among the answer's


class Report:
    """The text of an explanation, cut into pieces that can be shown: whole characters, or words.

    The placeholder tokens of an image or a sound are one piece. An image classifier's explanation has no pieces.

    Attributes:
        media: its images and sounds.
        texts, starts: each piece's text and first token. An answer's pieces follow the prompt's.
        origins: who wrote each: `PROMPT` for the user, `TEMPLATE` or `ANSWER`.
        words: the number of the word that each belongs to.
        prompt_pieces: how many come before the answer.
        second_text: the piece with which the second text of a pair starts, or a decoder's tokens, if any.
        marked: the pieces at which the score is read: a tagged token, a mask, or an answer's span.
    """

    def __init__(self, evidence: BaseExplanation, words: bool = False) -> None:
        self.evidence, self.in_words, tokens = evidence, words, evidence.tokens
        length, self.media = len(tokens), media_of(evidence)
        if isinstance(evidence, AnswerExplanation):
            length = evidence.prompt_length
            tokens = tokens[:length] + evidence.answer_tokens
        is_template = np.zeros(length) if evidence.is_template is None else evidence.is_template[:length]
        origins = [TEMPLATE if flag else PROMPT for flag in is_template] + [ANSWER] * (len(tokens) - length)
        segments = np.zeros(length) if evidence.segments is None else evidence.segments[:length]
        second = (np.flatnonzero(np.diff(segments))[:1] + 1).tolist()
        changes = [i for i in range(1, length) if tokens[i] and origins[i] != origins[i - 1]]
        if self.media:  # placeholders have no text, and would go with the token after them
            changes += [i for i in range(1, length) if tokens[i] and not tokens[i - 1] and is_template[i - 1]]
        runs = list(pairwise(sorted({0, *changes, *second, length, len(tokens)})))

        def cut(starts_of: Callable[[Sequence[str]], list[int]]) -> list[int]:
            return [first + start for first, end in runs for start in starts_of(tokens[first:end])]

        first_of_words, self._length = cut(word_starts), len(tokens)
        self.starts = first_of_words if words else cut(character_starts)
        self.texts, self.origins = joined(tokens, self.starts), [origins[start] for start in self.starts]
        self.words: list[int] = (np.searchsorted(first_of_words, self.starts, side="right") - 1).tolist()
        self.prompt_pieces = len(self.starts) - self.origins.count(ANSWER)
        self.second_text = self.starts.index(second[0]) if second else None
        at = np.searchsorted(self.starts, getattr(evidence, "at", []), side="right").tolist()
        self.marked = range(at[0] - 1, at[-1]) if at else range(0)

    @cached_property
    def whole(self) -> View:
        e, count = self.evidence, len(self.starts)
        read_at = getattr(e, "at", []) if getattr(e, "target_kind", "") == "activation" else []
        read_at = read_at or np.flatnonzero(e.layer_relevance[-1:].any(axis=0)).tolist()
        return self._view([e], read_at or range(len(e.tokens)), range(self.prompt_pieces, count), count)

    @property
    def has_steps(self) -> bool:
        return isinstance(self.evidence, AnswerExplanation) and self.evidence.steps is not None

    @cached_property
    def steps(self) -> list[View]:
        """A view for each piece of an answer that was explained token by token."""
        return [self.part(range(i, i + 1)) for i in range(self.prompt_pieces, len(self.starts)) if self.has_steps]

    def part(self, pieces: range) -> View:
        """The view of some pieces of such an answer."""
        e, start, end = self.evidence, self.starts[pieces.start], [*self.starts, self._length][pieces.stop]
        assert isinstance(e, AnswerExplanation)
        rows = slice(start - e.prompt_length, end - e.prompt_length)
        seen = pieces.stop if end - start > 1 else pieces.start  # its first tokens are evidence for its later ones
        return self._view((e.steps or [])[rows], range(start - 1, end - 1), pieces, seen, rows)

    @property
    def caption(self) -> str:
        """The model, its edits and the rules."""
        e = self.evidence
        return " minus ".join(dict.fromkeys(map(_run_name, [e] if e.minus is None else [e, e.minus])))

    def evidence_pieces(self, view: View) -> list[int]:
        """The user's own pieces, and those of an answer that come before what is explained."""
        return [piece for piece in range(view.pieces.start) if self.origins[piece] != TEMPLATE]

    def scale(self, view: View) -> float:
        """The end of the text's colour scale."""
        own = view.relevance[self._scaling(view)]
        return largest(own if own.any() else view.relevance)

    def layer_scale(self, view: View) -> float:
        """Late layers put the whole score on one token, so the median row's scale serves for all."""
        tops = np.abs(view.layers[:, self._scaling(view)]).max(axis=1, initial=0)
        return float(np.quantile(tops[tops > 0], 0.5, method="higher")) if tops.any() else largest(view.layers)

    def _scaling(self, view: View) -> list[int]:
        """A template and the first token draw much relevance, so they set no scale."""
        return [piece for piece in self.evidence_pieces(view) if piece]

    def ranked(self, view: View, pieces: Iterable[int], words: bool) -> list[Word]:
        """From most for to most against. Without `words`, a word counts as its strongest piece, as the colours do."""
        found = []
        for _, group in groupby(pieces, self.words.__getitem__):
            parts = [Word(self.texts[piece], float(view.relevance[piece]), piece) for piece in group]
            word = Word("".join(part.text for part in parts), sum(part.relevance for part in parts), parts[0].piece)
            if not words and word.relevance:
                word = word._replace(relevance=(max if word.relevance > 0 else min)(part.relevance for part in parts))
            found += [word] if words else [word, *(part for part in parts if part.relevance * word.relevance <= 0)]
        return sorted(found, key=lambda word: -word.relevance)

    def leaders(self, view: View) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
        """For a tally over many prompts: the leading words of `evidence_pieces`, without punctuation."""
        words = self.ranked(view, self.evidence_pieces(view), words=True)
        toward, away = leading([word for word in words if not is_punctuation(word.text)])
        return [(w.text.strip(), w.relevance) for w in toward], [(w.text.strip(), w.relevance) for w in away]

    def attention(self, view: View) -> list[Floats | None] | None:
        """For each layer that has maps, how much each head looked at each piece as it predicted, (heads, P).

        It is the mean over the tokens that the score is read from, or in an encoder's layer over the source.
        """
        if (maps := self.evidence.attention_maps) is None or not self.texts:
            return None
        return [None if layer is None else self._by_piece([_mean_weights(layer, view.query_tokens)]) for layer in maps]

    def _by_piece(self, arrays: list[Floats]) -> Floats:
        """Add up arrays whose last axes run over the first tokens."""
        if not self.starts:
            return np.zeros((0,) * (arrays[0].ndim - 1))  # its last two axes are an image's
        return np.add.reduceat(stacked(arrays, self._length).sum(axis=0, dtype=np.float64), self.starts, axis=-1)

    def _view(
        self,
        parts: Sequence[BaseExplanation],
        query_tokens: Sequence[int],
        pieces: range,
        seen: int,
        rows: slice | None = None,
    ) -> View:
        return View(
            self._by_piece([part.relevance for part in parts]),
            self._by_piece([part.layer_relevance for part in parts]),
            np.sum([part.head_relevance for part in parts], axis=0),
            [np.sum(maps, axis=0) for maps in zip(*([x.relevance for x in media_of(e)] for e in parts), strict=True)],
            Account(**{name: sum(vars(part.account)[name] for part in parts) for name in vars(parts[0].account)}),
            query_tokens,
            pieces,
            seen,
            rows,
        )


def _run_name(e: BaseExplanation) -> str:
    more = len(e.edits) - NAMED_EDITS
    edits = f" edited by {listed(e.edits[:NAMED_EDITS] + [f'{more} more'] * (more > 0))}" if e.edits else ""
    gammas = listed([f"{name} {value:g}" for name in ("gamma", "residual_gamma") if (value := getattr(e, name))])
    return f"{e.model}{edits}, {_RULE_NAMES.get(e.attention, e.attention)}{gammas and ' with '}{gammas}"


def _mean_weights(weights: Floats, query_tokens: Sequence[int]) -> Floats:
    rows = weights[:, query_tokens]
    return np.asarray((rows if rows.any() else weights[:, weights.any(axis=(0, 2))]).mean(axis=1))


def is_punctuation(text: str) -> bool:
    return all(character.isspace() or unicodedata.category(character).startswith("P") for character in text)
