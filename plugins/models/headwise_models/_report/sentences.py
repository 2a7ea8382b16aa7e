"""What an explanation says, in words: first plainly, and then in the terms of its score."""

from bisect import bisect_left, bisect_right
from collections import Counter
from typing import NamedTuple

import numpy as np

from headwise._internal.services import printable
from headwise_models._report import media
from headwise_models._report.view import TEMPLATE, Report, View, Word, is_punctuation, leading
from headwise_models._report.wording import counted, isolated, listed, number, percent, quoted
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.explanation import BaseExplanation, Explanation, ranked_heads

NAMED_HEADS = 5
_NAMED_LAYERS = 3
_SCORE_NAMES = {"centered": "centered logit", "dot": "dot product"}
_UNNAMED = "LABEL_0"  # what transformers calls a model's only output


class _Subject(NamedTuple):
    """What is explained, and a clause that says what the model made of it. A bare number has no name."""

    name: str | None
    clause: str
    contrast: str | None = None


def lead(report: Report, view: View) -> str:
    """What the model did, and so what the colours are about."""
    e, other = report.evidence, report.evidence.minus
    ours = _subject(e, view.part).clause
    if other is None:
        return f"The {'edited ' * bool(e.edits)}model {ours}.{' A higher score is a better match.' * _is_reranker(e)}"
    first, second = ("the first model", "the second") if e.model != other.model else ("the model", "it")
    if e.edits != other.edits:
        first, second = (f"the {n}{', edited,' * bool(x.edits)}" for n, x in (("first", e), ("second", other)))
    return f"One explanation minus another: {first} {ours}; {second} {_subject(other, view.part).clause}."


def evidence(report: Report, view: View, words: bool | None = None) -> str:
    """What counts most, each way. It names what is coloured most: among `words`, or else among pieces."""
    e, words, own = report.evidence, report.in_words if words is None else words, report.evidence_pieces(view)
    found = [media.sentence(*pair) for pair in zip(report.media, view.maps, strict=True)]
    if found and not own:
        return " ".join(found)
    name, _, contrast = _subject(e, view.part)
    if e.minus is not None:
        sides = "counts for more in the first", "For less"
    elif name is None:
        sides = "raises it most", "What lowers it"
    elif contrast is not None:
        sides = f"speaks for {name} rather than {contrast}", f"For {contrast}"
    else:
        sides = f"speaks most for {name}", "Against it"
    ranked = report.ranked(view, own, words)
    leaders = leading(ranked)
    counts = Counter(word.text.strip() for side in leaders for word in side)
    for_it, against = (listed([_named(report, w, counts[w.text.strip()] > 1) for w in side]) for side in leaders)
    found.append(f"{'In the text, what' if found else 'What'} {sides[0]}: {for_it or 'no word'}.")
    found += [f"{sides[1]}: {against}."] * bool(against)
    template = [piece for piece, origin in enumerate(report.origins) if origin == TEMPLATE]
    for pieces, whose in ((template, "which was added to the text"), (view.pieces, "in the answer itself")):
        word = max(report.ranked(view, pieces, words), key=lambda word: abs(word.relevance), default=None)
        if word and abs(word.relevance) > max((abs(each.relevance) for each in ranked), default=0):
            found.append(f"{quoted(word.text)}, {whose}, is stronger still ({word.relevance:+.3g}).")
    return " ".join(found)


def _named(report: Report, word: Word, is_repeated: bool) -> str:
    """A punctuation mark, or a word that is named twice, is told from its like by the word before it."""
    if not (is_repeated or is_punctuation(word.text)) or not word.piece:
        return quoted(word.text)
    before = report.texts[bisect_left(report.words, report.words[word.piece - 1]) : word.piece]
    return f"{quoted(word.text)} after {quoted(''.join(before))}"


def subject_name(e: BaseExplanation) -> str:
    return _subject(e, None).name or f"a higher {'activation' if e.score_kind == 'activation' else 'score'}"


def scale_ends(e: BaseExplanation) -> tuple[str, str]:
    """What blue and red mean."""
    if e.minus is not None:
        return "less", "more"
    return ("lowers", "raises") if isinstance(e, Explanation) and is_number(e) else ("against", "for")


def text_names(report: Report) -> tuple[str, ...]:
    """What the two texts are, if there are two."""
    e = report.evidence
    if report.second_text is None:
        return ()
    if _is_reranker(e):
        return "Query", "Passage"
    if getattr(e, "target_kind", "") == "answer":
        return "Question", "Context"
    return ("Input", "Output") if _has_decoder_tokens(e) else ("First text", "Second text")


def rivals(report: Report, view: View) -> str:
    e = report.evidence
    if e.minus is None and isinstance(e, AnswerExplanation) and e.steps and view.part:
        first, *later = e.steps[view.part]
        return _rivals_line(first, "Rivals of its first token" if later else None)
    return _rivals_line(e) if isinstance(e, Explanation) and e.minus is None else ""


def _rivals_line(e: Explanation, opening: str | None = None) -> str:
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
        return f"{'difference' if e.minus else _number_name(e)} {number(e.score)}"
    return e.target if e.contrast is None else f"{e.target}, not {e.contrast.strip(' ') or e.contrast}"


def stacks(report: Report) -> str:
    """How an encoder-decoder's layers and heads are numbered."""
    e, start = report.evidence, report.second_text or 0
    if not _has_decoder_tokens(e):
        return ""
    count = int(report.whole.layers[:, start:].any(axis=1).argmax()) if e.head_counts else 0
    return (
        f"The first {count} layers are the encoder's. In the others, the later half of the heads read the source."
    ) * bool(count)


def summary(report: Report, view: View) -> str:
    e = report.evidence
    if not isinstance(e, AnswerExplanation):
        assert isinstance(e, Explanation)
        return _headline(e)
    odds, score = e.probabilities[view.part or slice(None)], e.score
    what = f"answer of {counted(len(odds), 'token')}"
    if view.part and e.steps:
        what, score = _typed("".join(e.answer_tokens[view.part])), sum(step.score for step in e.steps[view.part])
    name = "total " * (len(odds) > 1) + _SCORE_NAMES.get(e.score_kind, e.score_kind)
    name = name if e.contrast is None else f"score minus that of {_typed(e.contrast)}"
    if e.minus is not None:
        return f"{what}: difference in {name} {score:.3f}"
    return f"{what}: probability {percent(float(odds.prod(dtype=np.float64)))}, {name} {score:.3f}"


def _headline(e: Explanation) -> str:
    what = f"{'prediction' if e.target_id == e.prediction_id else 'target'} {_typed(e.target)}"
    if is_number(e):
        what = "score" if e.target == _UNNAMED else isolated(printable(e.target))
    name = _SCORE_NAMES.get(e.score_kind, e.score_kind)
    name = name if e.contrast is None else f"logit minus that of {_typed(e.contrast)}"
    if e.minus is not None:
        return f"{what}: difference in {name} {number(e.score)}"
    if e.probability is None or is_number(e):
        return f"{what}: {name} {number(e.score)}"
    return f"{what}: probability {percent(e.probability)}, {name} {e.score:.3f}"


def is_number(e: Explanation) -> bool:
    """Whether the model gives one number, as a reranker or an embedder does. Old JSON has no segments or rivals."""
    return e.probability is None or (e.target_kind == "label" and not e.rivals and e.segments is not None)


def account(report: Report, view: View) -> str:
    shares = vars(view.account)
    names = {} if report.texts else {"tokens": "patches", "image": "second image"}
    shown = {names.get(name, name): x for name, x in shares.items() if name == "tokens" or abs(x) >= 0.0005}
    terms = " + ".join(f"{value:.3f} {name}" for name, value in shown.items()).replace("+ -", "- ")
    return f"score {sum(shares.values()):.3f} = {terms}"


def comparison(view: View) -> str:
    """What the figures can be compared with."""
    values = np.concatenate([view.relevance, *(each.ravel() for each in view.maps)], dtype=np.float64)
    score, total = float(sum(vars(view.account).values())), float(values.sum())
    red, blue = values.clip(0).sum(), values.clip(max=0).sum()
    found = f"The colours add up to {total:+,.3f}" + (
        f": {red:+,.3f} in red and {blue:+,.3f} in blue." if min(red, -blue) >= 0.0005 else "."
    )
    rest = f" The other {score - total:+,.3f} of the score stays inside the model." * (abs(score - total) >= 0.0005)
    return f"{found}{rest} Compare these figures with each other: none is a share of the score, or a probability."


def _subject(e: BaseExplanation, part: slice | None) -> _Subject:
    if isinstance(e, AnswerExplanation):
        rows = part or slice(None)
        text, odds = quoted("".join(e.answer_tokens[rows])), percent(float(e.probabilities[rows].prod(dtype=float)))
        if part:
            return _Subject(text, f"gives {text} a probability of {odds} at this place in the answer")
        return _Subject("the answer", f"gives the answer {text} a probability of {odds}", _quoted(e.contrast))
    assert isinstance(e, Explanation)
    is_pair = _has_second_text(e) if e.tokens else bool(e.media)
    noun = "text" if e.tokens else "image"
    text = f"this pair of {noun}s" if is_pair else f"this {noun}"
    if e.probability is None or is_number(e):
        score = number(e.score + (e.minus.score if e.minus else 0))
        if e.target_kind == "activation":
            where = ""
            if e.at:
                where = f", at {quoted(_word_at(e))} (token {e.at[0]})" if e.tokens else f", at its token {e.at[0]}"
            return _Subject(None, f"has an activation of {score} in {printable(e.target)}{where}")
        if _number_name(e) == "similarity":
            kind = _SCORE_NAMES.get(e.score_kind, e.score_kind)
            return _Subject(None, f"gives {text} a similarity ({kind}) of {score}")
        labels = " minus ".join(quoted(label) for label in (e.target, e.contrast) if label is not None)
        return _Subject(None, f"gives {text} a score of {score}" + f" for {labels}" * (labels != quoted(_UNNAMED)))
    name, odds, place = quoted(e.target), percent(e.probability), quoted(_word_at(e))
    if e.target_kind == "answer":
        role, clause = "as the answer", f"answers {name}"
    elif e.target_kind == "token":
        role = f"in place of {place}" if e.at else "as the first token of its reply" if is_pair else "as the next token"
        clause = f"predicts {name} {role}"
    else:
        role, clause = f"as the label of {place if e.at else text}", f"labels {place if e.at else text} as {name}"
    if e.target_id == e.prediction_id:
        return _Subject(name, f"{clause}, with a probability of {odds}", _quoted(e.contrast))
    clause = f"gives {name} a probability of {odds} {role}, and prefers {quoted(e.prediction)}"
    return _Subject(name, clause, _quoted(e.contrast))


def _number_name(e: Explanation) -> str:
    return {"cosine": "similarity", "dot": "similarity", "activation": "activation"}.get(e.score_kind, "score")


def _has_second_text(e: BaseExplanation) -> bool:
    return e.segments is not None and bool(e.segments.any())


def _has_decoder_tokens(e: BaseExplanation) -> bool:
    return _has_second_text(e) and getattr(e, "target_kind", "token") == "token" and not getattr(e, "at", None)


def _is_reranker(e: BaseExplanation) -> bool:
    return isinstance(e, Explanation) and is_number(e) and e.target == _UNNAMED and _has_second_text(e)


def _word_at(e: Explanation) -> str:
    """The word that is labelled, or the one token that is filled in or read."""
    if not e.at or e.target_kind == "token":
        return "".join(e.tokens[index] for index in e.at)
    report = Report(e, words=e.target_kind != "activation")
    return report.texts[bisect_right(report.starts, e.at[0]) - 1]


def _quoted(text: str | None) -> str | None:
    return None if text is None else quoted(text)


def _typed(text: str) -> str:
    """As it would be written in Python."""
    return isolated(repr(text))
