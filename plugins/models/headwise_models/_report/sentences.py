"""What an explanation says, in words: first plainly, and then in the terms of its score."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from headwise_models._report.view import Report, View
from headwise_models._report.wording import counted, isolated, listed, percent, quoted
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.explanation import Account, BaseExplanation, Explanation, ranked_heads
from headwise_models._results.image import ImageExplanation

NAMED_HEADS = 5
_NAMED_LAYERS = 3
_SCORE_NAMES = {"centered": "centered logit", "dot": "dot product"}


class _Subject(NamedTuple):
    """What is explained, and a clause that says what the model made of it. A bare number has no name."""

    name: str | None
    verdict: str
    contrast: str | None = None


def lead(report: Report, view: View) -> str:
    """What the model did, and so what the colours are about."""
    e = report.evidence
    ours = _subject(e, view.part)
    if e.minus is None:
        return f"The model {ours.verdict}."
    first, second = ("the model", "it") if e.model == e.minus.model else ("the first model", "the second")
    theirs = _subject(e.minus, view.part)
    return f"One explanation minus another: {first} {ours.verdict}; {second} {theirs.verdict}."


def evidence(report: Report, view: View) -> str:
    """The words that count most, each way."""
    e = report.evidence
    for_it, against = (listed([quoted(text) for text, _ in side]) for side in report.leaders(view))
    name, _, contrast = _subject(e, view.part)
    if e.minus is not None:
        sides = "What counts for more in the first: ", "For less: "
    elif name is None:
        sides = "What raises it most: ", "What lowers it: "
    elif contrast is not None:
        sides = f"What speaks for {name} rather than {contrast}: ", f"For {contrast}: "
    else:
        sides = f"What speaks most for {name}: ", "Against it: "
    return f"{sides[0]}{for_it or 'no word of the text'}." + (f" {sides[1]}{against}." if against else "")


def subject_name(e: BaseExplanation) -> str:
    return _subject(e, None).name or "a higher score"


def rivals(report: Report, view: View) -> str:
    e = report.evidence
    if e.minus is None and isinstance(e, AnswerExplanation) and e.steps and view.part:
        first, *later = e.steps[view.part]
        return rivals_line(first, "Rivals of its first token" if later else None)
    return rivals_line(e) if isinstance(e, Explanation) and e.minus is None else ""


def rivals_line(e: Explanation | ImageExplanation, opening: str | None = None) -> str:
    bare = [text.strip() for text in (e.target, *(text for text, _ in e.rivals))]
    named = [f"{quoted(text, exact=bare.count(text.strip()) > 1)} {percent(share)}" for text, share in e.rivals]
    noun = "Runners-up" if e.target_id == e.prediction_id else "Its rivals"
    return f"{opening or noun}: {', '.join(named)}." if named else ""


def heads(report: Report, view: View) -> str:
    ranked = ranked_heads(view.heads, report.evidence.head_counts)[:NAMED_HEADS]
    named = [f"layer {layer} head {head} ({value:+.3g})" for layer, head, value in ranked if value]
    return f"The strongest heads are {listed(named)}." if named else ""


def layers(view: View) -> str:
    totals = view.heads.sum(axis=1)
    ranked = np.argsort(-np.abs(totals), kind="stable")[:_NAMED_LAYERS]
    named = [f"layer {layer} ({totals[layer]:+.3g})" for layer in ranked if totals[layer]]
    return f"The strongest layers, by the sum of their heads, are {listed(named)}." if named else ""


def ending(e: BaseExplanation) -> str | None:
    """What the text leads to, and the colours are about. An answer is part of the text."""
    if not isinstance(e, Explanation):
        return f"not {e.contrast.strip(' ')}" if isinstance(e, AnswerExplanation) and e.contrast else None
    if is_number(e):
        return f"{'difference' if e.minus else 'similarity' if e.probability is None else 'score'} {e.score:.3f}"
    return e.target if e.contrast is None else f"{e.target}, not {e.contrast.strip(' ') or e.contrast}"


def stacks(report: Report) -> str:
    """How an encoder-decoder's layers and heads are numbered."""
    e, start = report.evidence, report.second_text
    if start is None or getattr(e, "target_kind", "token") != "token" or getattr(e, "at", None):
        return ""
    count = int(report.whole.layers[:, start:].any(axis=1).argmax()) if e.head_counts else 0
    return (
        f"The first {count} layers are the encoder's. In the others, the later half of the heads read the source."
    ) * bool(count)


def summary(report: Report, view: View) -> str:
    e = report.evidence
    if not isinstance(e, AnswerExplanation):
        assert isinstance(e, Explanation)
        return headline(e)
    odds, score = e.probabilities[view.part or slice(None)], e.score
    what = f"answer of {counted(len(odds), 'token')}"
    if view.part and e.steps:
        what, score = _typed("".join(e.answer_tokens[view.part])), sum(step.score for step in e.steps[view.part])
    name = "total " * (len(odds) > 1) + _SCORE_NAMES.get(e.score_kind, e.score_kind)
    name = name if e.contrast is None else f"score minus that of {_typed(e.contrast)}"
    if e.minus is not None:
        return f"{what}: difference in {name} {score:.3f}"
    return f"{what}: probability {percent(float(odds.prod(dtype=np.float64)))}, {name} {score:.3f}"


def headline(e: Explanation | ImageExplanation) -> str:
    what = f"{'prediction' if e.target_id == e.prediction_id else 'target'} {_typed(e.target)}"
    name = _SCORE_NAMES.get(e.score_kind, e.score_kind)
    name = name if e.contrast is None else f"logit minus that of {_typed(e.contrast)}"
    if isinstance(e, Explanation) and e.minus is not None:
        return f"{what}: difference in {name} {e.score:.3f}"
    if e.probability is None:
        return f"{e.target}: {name} {e.score:.3f}"
    return f"{what}: probability {percent(e.probability)}, {name} {e.score:.3f}"


def is_number(e: Explanation) -> bool:
    """Whether the model gives one number, as a reranker or an embedder does. Old JSON has no segments or rivals."""
    return e.probability is None or (e.target_kind == "label" and not e.rivals and e.segments is not None)


def account_line(account: Account) -> str:
    shares = vars(account)
    terms = [f"{value:.3f} {name}" for name, value in shares.items() if name == "tokens" or abs(value) >= 0.0005]
    return f"score {sum(shares.values()):.3f} = {' + '.join(terms).replace('+ -', '- ')}"


def _subject(e: BaseExplanation, part: slice | None) -> _Subject:
    if isinstance(e, AnswerExplanation):
        rows = part or slice(None)
        text, odds = quoted("".join(e.answer_tokens[rows])), percent(float(e.probabilities[rows].prod(dtype=float)))
        if part:
            return _Subject(text, f"gives {text} a probability of {odds} at this place in the answer")
        return _Subject("the answer", f"gives the answer {text} a probability of {odds}", _quoted(e.contrast))
    assert isinstance(e, Explanation)
    is_pair = e.segments is not None and e.segments.any()
    text = "this pair of texts" if is_pair else "this text"
    if e.probability is None or is_number(e):
        score, kind = e.score + (e.minus.score if e.minus else 0), _SCORE_NAMES.get(e.score_kind, e.score_kind)
        measure = f"a similarity ({kind})" if e.probability is None else "a score"
        return _Subject(None, f"gives {text} {measure} of {score:.3f}")
    name, odds, place = quoted(e.target), percent(e.probability), quoted(_word_at(e))
    if e.target_kind == "answer":
        role, verdict = "as the answer", f"answers {name}"
    elif e.target_kind == "token":
        role = f"in place of {place}" if e.at else "as the first token of its reply" if is_pair else "as the next token"
        verdict = f"predicts {name} {role}"
    else:
        role, verdict = f"as the label of {place if e.at else text}", f"labels {place if e.at else text} as {name}"
    if e.target_id == e.prediction_id:
        return _Subject(name, f"{verdict}, with a probability of {odds}", _quoted(e.contrast))
    verdict = f"gives {name} a probability of {odds} {role}, and prefers {quoted(e.prediction)}"
    return _Subject(name, verdict, _quoted(e.contrast))


def _word_at(e: Explanation) -> str:
    """The word that is labelled, or the one token that is filled in."""
    if not e.at or e.target_kind == "token":
        return "".join(e.tokens[index] for index in e.at)
    report = Report(e, words=True)
    return report.texts[bisect_right(report.starts, e.at[0]) - 1]


def _quoted(text: str | None) -> str | None:
    return None if text is None else quoted(text)


def _typed(text: str) -> str:
    """As it would be written in Python."""
    return isolated(repr(text))
