"""What the terminal, the page and the figure all show: pieces of text, their values and their colours."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from headwise_models._arrays import Floats
from headwise_models._results.answer import AnswerExplanation, stacked
from headwise_models._results.explanation import Account, BaseExplanation
from headwise_models._text.words import character_starts, joined, word_starts

FOR, AGAINST = (214, 96, 77), (67, 147, 195)  # red and blue stay apart under every common colour blindness
RULE_NAMES = {"attnlrp": "AttnLRP", "cplrp": "CP-LRP"}
PROMPT, TEMPLATE, ANSWER = "prompt", "template", "answer"
_NAMED_WORDS = 3
_WORTH_NAMING = 0.1  # of the strongest word's relevance


def colour(strength: float) -> tuple[int, ...]:
    """From white at 0, to `FOR` at 1 and `AGAINST` at -1, where it stays."""
    share = min(abs(strength), 1)
    return tuple(round(255 + (channel - 255) * share) for channel in (FOR if strength >= 0 else AGAINST))


def largest(values: Floats) -> float:
    """The end of a colour scale."""
    return float(np.abs(values).max(initial=0)) or 1.0


@dataclass(frozen=True)
class View:
    """The evidence for one thing: a prediction, a whole answer, or a part of an answer. P counts pieces."""

    relevance: Floats  # (P,)
    layers: Floats  # (layers, P)
    heads: Floats  # (layers, heads)
    account: Account
    asking: Sequence[int]  # the tokens whose attention made the prediction
    pieces: range  # those that are explained; for a prediction there are none, and it starts at P
    seen: int  # the pieces from this one on came too late to count
    part: slice | None = None  # for a part of an answer, its tokens among the answer's


class Report:
    """The text of an explanation, cut into pieces that can be shown: whole characters, or words.

    Attributes:
        texts, starts: each piece's text and first token. An answer's pieces follow the prompt's.
        origins: who wrote each: `PROMPT` for the user, `TEMPLATE` or `ANSWER`.
        words: the number of the word that each belongs to.
        prompt_pieces: how many come before the answer.
        second_text: the piece with which the second text of a pair starts, or a decoder's tokens, if any.
        marked: the pieces at which the score is read: a tagged token, a mask, or an answer's span.
    """

    def __init__(self, evidence: BaseExplanation, words: bool = False) -> None:
        self.evidence, self.in_words, tokens = evidence, words, evidence.tokens
        length = len(tokens)
        if isinstance(evidence, AnswerExplanation):
            length = evidence.prompt_length
            tokens = tokens[:length] + evidence.answer_tokens
        is_template = np.zeros(length) if evidence.is_template is None else evidence.is_template[:length]
        origins = [TEMPLATE if flag else PROMPT for flag in is_template] + [ANSWER] * (len(tokens) - length)
        second = [] if evidence.segments is None else np.flatnonzero(evidence.segments[:length])[:1].tolist()
        changes = [i for i in range(1, length) if tokens[i] and origins[i] != origins[i - 1]]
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
        asking = np.flatnonzero(e.layer_relevance[-1:].any(axis=0)).tolist()  # the tokens that the score is read from
        return self._view([e], asking or range(len(e.tokens)), range(self.prompt_pieces, count), count)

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
        e = self.evidence
        both = [e] if e.minus is None else [e, e.minus]
        return " minus ".join(dict.fromkeys(f"{each.model}, {RULE_NAMES[each.attention]}" for each in both))

    def evidence_pieces(self, view: View) -> list[int]:
        """The user's own pieces, and those of an answer that come before what is explained."""
        return [piece for piece in range(view.pieces.start) if self.origins[piece] != TEMPLATE]

    def scale(self, view: View, values: Floats | None = None) -> float:
        """The end of the text's colour scale. A template and the first token draw much, so they do not set it."""
        values = view.relevance if values is None else values
        own = values[[piece for piece in self.evidence_pieces(view) if piece]]
        return largest(own if own.any() else values)

    def leaders(self, view: View) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
        """The few words of `evidence_pieces` that count most for, and against. Marks are no words."""
        words = dict[int, tuple[str, float]]()
        for piece in self.evidence_pieces(view):
            text, value = words.get(self.words[piece], ("", 0.0))
            words[self.words[piece]] = text + self.texts[piece], value + float(view.relevance[piece])
        named = [(text.strip(), value) for text, value in words.values() if not _is_punctuation(text)]
        named.sort(key=lambda word: -word[1])
        least = _WORTH_NAMING * max((abs(value) for _, value in named), default=0)
        return [w for w in named[:_NAMED_WORDS] if w[1] > least], [
            w for w in named[::-1][:_NAMED_WORDS] if w[1] < -least
        ]

    def attention(self, view: View) -> list[Floats | None] | None:
        """For each layer that has maps, how much each head looked at each piece as it predicted, (heads, P).

        It is the mean over the tokens that the score is read from, or in an encoder's layer over the source.
        """
        if (maps := self.evidence.attention_maps) is None:
            return None
        return [None if layer is None else self._by_piece([_looked(layer, view.asking)]) for layer in maps]

    def _by_piece(self, arrays: list[Floats]) -> Floats:
        """Add up arrays whose last axes run over the first tokens."""
        return np.add.reduceat(stacked(arrays, self._length).sum(axis=0, dtype=np.float64), self.starts, axis=-1)

    def _view(
        self,
        parts: Sequence[BaseExplanation],
        asking: Sequence[int],
        pieces: range,
        seen: int,
        rows: slice | None = None,
    ) -> View:
        return View(
            self._by_piece([part.relevance for part in parts]),
            self._by_piece([part.layer_relevance for part in parts]),
            np.sum([part.head_relevance for part in parts], axis=0),
            Account(**{name: sum(vars(part.account)[name] for part in parts) for name in vars(parts[0].account)}),
            asking,
            pieces,
            seen,
            rows,
        )


def _looked(weights: Floats, asking: Sequence[int]) -> Floats:
    rows = weights[:, asking]
    return np.asarray((rows if rows.any() else weights[:, weights.any(axis=(0, 2))]).mean(axis=1))


def _is_punctuation(text: str) -> bool:
    return all(character.isspace() or unicodedata.category(character).startswith("P") for character in text)
