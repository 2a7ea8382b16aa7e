"""What the terminal, the page and the figure all show: pieces of text, their values, colours and sentences."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headwise_models._explaining.answer import AnswerExplanation, stacked
from headwise_models._explaining.explanation import Account, Evidence, Explanation
from headwise_models._explaining.image_explanation import ImageExplanation
from headwise_models._explaining.scores import Floats
from headwise_models._text.words import character_starts, joined, word_starts

FOR, AGAINST = (214, 96, 77), (67, 147, 195)  # red and blue stay apart under every common colour blindness
_SCORE_NAMES = {"centered": "centered logit", "logit": "logit", "cosine": "cosine", "dot": "dot product"}
RULE_NAMES = {"attnlrp": "AttnLRP", "cplrp": "CP-LRP"}


def colour(strength: float) -> tuple[int, ...]:
    """From white at 0, to `FOR` at 1 and `AGAINST` at -1."""
    return tuple(round(255 + (channel - 255) * abs(strength)) for channel in (FOR if strength >= 0 else AGAINST))


def largest(values: Floats) -> float:
    """The end of a colour scale."""
    return float(np.abs(values).max(initial=0)) or 1.0


@dataclass(frozen=True)
class View:
    """The evidence for one thing: a prediction, a whole answer, or a piece of an answer. P counts pieces."""

    summary: str
    account: str
    relevance: Floats  # (P,)
    layers: Floats  # (layers, P)
    heads: Floats  # (layers, heads)
    seen: int  # the pieces from this one on came too late to count
    asking: int | None  # the token whose attention made the prediction, if there is one such


class Report:
    """The text of an explanation, cut into pieces that can be shown: whole characters, or words.

    Attributes:
        texts, starts: each piece's text and first token. An answer's pieces follow the prompt's.
        prompt_pieces: how many are the prompt's.
    """

    def __init__(self, evidence: Evidence, words: bool = False) -> None:
        self.evidence, cut = evidence, word_starts if words else character_starts
        prompt, answer = evidence.tokens, []
        if isinstance(evidence, AnswerExplanation):
            prompt, answer = evidence.tokens[: evidence.prompt_length], evidence.answer_tokens
        self.starts = cut(prompt)
        self.prompt_pieces, self._length = len(self.starts), len(prompt) + len(answer)
        self.starts += [len(prompt) + start for start in (cut(answer) if answer else ())]
        self.texts = joined(prompt + answer, self.starts)

    @cached_property
    def whole(self) -> View:
        e, asking = self.evidence, None
        if isinstance(e, AnswerExplanation):
            count = len(e.answer_ids)
            summary = f"answer of {count} token{'s' * (count > 1)}: {_odds(e, e.probabilities, e.score)}"
        else:
            assert isinstance(e, Explanation)
            summary, asking = headline(e), len(e.tokens) - 1 if e.target_kind == "token" else 0
        return self._view(summary, [e], len(self.starts), asking)

    @cached_property
    def steps(self) -> list[View]:
        """A view for each piece of an answer that was explained token by token."""
        e, views = self.evidence, list[View]()
        if not isinstance(e, AnswerExplanation) or e.steps is None:
            return views
        ends = [*self.starts[1:], self._length]
        for piece in range(self.prompt_pieces, len(self.starts)):
            start, end = self.starts[piece], ends[piece]
            rows = slice(start - e.prompt_length, end - e.prompt_length)
            odds = _odds(e, e.probabilities[rows], sum(step.score for step in e.steps[rows]))
            seen = piece + (end - start > 1)  # its first tokens are evidence for its later ones
            views.append(self._view(f"{self.texts[piece]!r}: {odds}", [*e.steps[rows]], seen, start - 1))
        return views

    @property
    def caption(self) -> str:
        return f"{self.evidence.model}, {RULE_NAMES[self.evidence.attention]}"

    def attention(self, view: View) -> list[Floats | None] | None:
        """For each layer that has maps, how much each head looked at each piece as it predicted, (heads, P)."""
        maps = self.evidence.attention_maps
        if maps is None or view.asking is None:
            return None
        return [None if layer is None else self._by_piece([layer[:, view.asking]]) for layer in maps]

    def _by_piece(self, arrays: list[Floats]) -> Floats:
        """Add up arrays whose last axes run over the first tokens."""
        return np.add.reduceat(stacked(arrays, self._length).sum(axis=0, dtype=np.float64), self.starts, axis=-1)

    def _view(self, summary: str, parts: list[Evidence], seen: int, asking: int | None) -> View:
        shares = {name: sum(vars(part.account)[name] for part in parts) for name in vars(parts[0].account)}
        return View(
            summary,
            account_line(Account(**shares)),
            self._by_piece([part.relevance for part in parts]),
            self._by_piece([part.layer_relevance for part in parts]),
            np.sum([part.head_relevance for part in parts], axis=0),
            seen,
            asking,
        )


def headline(e: Explanation | ImageExplanation) -> str:
    role = "prediction" if e.target_id == e.prediction_id else "target"
    name = _SCORE_NAMES[e.score_kind] if e.contrast is None else f"logit minus that of {e.contrast!r}"
    if e.probability is None:
        return f"{e.score_kind} {e.target} {e.score:.3f}"
    return f"{role} {e.target!r}: probability {percent(e.probability)}, {name} {e.score:.3f}"


def _odds(e: AnswerExplanation, probabilities: Floats, score: float) -> str:
    total = "total " * (len(probabilities) > 1)
    name = total + _SCORE_NAMES[e.score_kind] if e.contrast is None else f"score minus that of {e.contrast!r}"
    return f"probability {percent(float(probabilities.prod()))}, {name} {score:.3f}"


def percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else f"{probability:.1e}"


def account_line(account: Account) -> str:
    shares = vars(account)
    terms = [f"{value:.3f} {name}" for name, value in shares.items() if name == "tokens" or abs(value) >= 0.0005]
    return f"score {sum(shares.values()):.3f} = {' + '.join(terms).replace('+ -', '- ')}"
