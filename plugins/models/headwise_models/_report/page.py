"""An explanation as HTML: a whole page, or the same inside a notebook.

Sentences are written here, and the text and the heads are coloured, so that they show where scripts do not run.
"""

from itertools import groupby
from typing import Any

import numpy as np

from headwise.services import printable
from headwise_models._arrays import Floats
from headwise_models._report import sentences, web
from headwise_models._report.view import TEMPLATE, Report, View, largest
from headwise_models._results.explanation import BaseExplanation


def fragment(evidence: BaseExplanation, words: bool = False) -> str:
    """`words` is how it opens."""
    report = Report(evidence)
    views = [report.whole, *report.steps, *map(report.part, _long_words(report))]
    data = {
        "texts": [printable(text) for text in report.texts],
        "starts": report.starts,
        "origins": report.origins,
        "words": report.words,
        "namedHeads": sentences.NAMED_HEADS,
        "views": [_view_data(report, view) for view in views],
    }
    runs = groupby(range(len(report.texts)), lambda i: (report.origins[i] == TEMPLATE, i >= (report.second_text or 0)))
    return web.fragment(
        "explanation",
        data,
        report=report,
        e=evidence,
        view=report.whole,
        lines=_lines(report, report.whole),
        ending=sentences.ending(evidence),
        stacks=sentences.stacks(report),
        runs=[(is_template, list(pieces)) for (is_template, _), pieces in runs],
        top=report.scale(report.whole),
        top_head=largest(report.whole.heads),
        words=words,
    )


def page(evidence: BaseExplanation, words: bool = False) -> str:
    report = Report(evidence)
    return web.document("explanation", sentences.lead(report, report.whole), fragment(evidence, words))


def _long_words(report: Report) -> list[range]:
    """The words of an answer that have several pieces, each of which has a view."""
    answer = range(report.prompt_pieces, len(report.texts)) if report.has_steps else ()
    words = (list(pieces) for _, pieces in groupby(answer, report.words.__getitem__))
    return [range(pieces[0], pieces[-1] + 1) for pieces in words if len(pieces) > 1]


def _lines(report: Report, view: View) -> dict[str, str]:
    return {
        "lead": sentences.lead(report, view),
        "evidence": sentences.evidence(report, view),
        "rivals": sentences.rivals(report, view),
        "heads": sentences.heads(report, view),
        "layers": sentences.layers(view),
        "summary": sentences.summary(report, view),
        "account": sentences.account_line(view.account),
    }


def _view_data(report: Report, view: View) -> dict[str, Any]:
    attention = report.attention(view)
    return {
        "lines": _lines(report, view),
        "start": view.pieces.start,
        "end": view.pieces.stop,
        "seen": view.seen,
        "relevance": rounded(view.relevance),
        "layers": rounded(view.layers),
        "heads": rounded(view.heads),
        "attention": attention and [None if layer is None else rounded(layer) for layer in attention],
    }


def rounded(values: Floats) -> Any:
    """Four decimals, or as many more as keep four digits of the largest value."""
    return values.astype(np.float64).round(max(4, 3 - int(np.floor(np.log10(largest(values)))))).tolist()
