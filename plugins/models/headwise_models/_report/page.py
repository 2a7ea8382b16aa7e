"""An explanation as HTML: a whole page, or the same inside a notebook.

Sentences are written here, and the text and the heads are coloured, so that they show where scripts do not run.
"""

import base64
import io
import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from headwise._internal.services import printable
from headwise_models._arrays import Floats
from headwise_models._report import media, sentences, web
from headwise_models._report.view import NAMED_EDITS, TEMPLATE, Report, View, largest
from headwise_models._report.wording import is_right_to_left
from headwise_models._results.explanation import BaseExplanation

_PREVIEW_SIZE = (1500, 800)  # the most pixels across, and down
_MOST_TICKS = 6


def page(evidence: BaseExplanation, whole: bool, words: bool = False) -> str:
    """`words` is how it opens."""
    report = Report(evidence)
    view, second, end = report.whole, report.second_text or 0, report.prompt_pieces
    data = {
        "texts": [printable(text) for text in report.texts],
        "starts": report.starts,
        "origins": report.origins,
        "words": report.words,
        "namedHeads": sentences.NAMED_HEADS,
        "views": [_view_data(report, each) for each in (view, *report.steps, *map(report.part, _long_words(report)))],
        "imageLayers": [] if report.texts else [_map_data([layer]) for layer in evidence.layer_relevance],
    }
    texts = [range(second), range(second, end)] if second else [range(end)]
    body = web.fragment(
        "explanation",
        data,
        report=report,
        e=evidence,
        view=view,
        lines=_lines(report, view),
        ending=sentences.ending(evidence),
        arrow=" \u200f← " if _ends_right_to_left(report, texts[-1]) else " → ",
        ends=sentences.scale_ends(evidence),
        stacks=sentences.stacks(report),
        text_names=sentences.text_names(report),
        texts=[[list(run) for _, run in groupby(text, report.origins.__getitem__)] for text in texts],
        media=[(medium, _data_url(medium), _ticks(medium)) for medium in report.media],
        named_edits=NAMED_EDITS,
        top=report.scale(view),
        head_rows=[(layer, view.heads[layer, :count]) for layer, count in enumerate(evidence.head_counts)],
        top_head=largest(view.heads),
        words=words,
    )
    return web.document("explanation", sentences.lead(report, view), body) if whole else body


def _ends_right_to_left(report: Report, pieces: range) -> bool:
    """A template's words do not set a line's direction, but its line breaks start a new one."""
    texts = ("\n" * ("\n" in report.texts[i]) if report.origins[i] == TEMPLATE else report.texts[i] for i in pieces)
    return is_right_to_left(printable("".join(texts), keep="\n\t").rpartition("\n")[2])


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
        "account": sentences.account(report, view),
        "comparison": sentences.comparison(view),
    }


def _view_data(report: Report, view: View) -> dict[str, Any]:
    attention = report.attention(view)
    return {
        "lines": _lines(report, view),
        "wordLines": {"evidence": sentences.evidence(report, view, words=True)},
        "start": view.pieces.start,
        "end": view.pieces.stop,
        "seen": view.seen,
        "relevance": rounded(view.relevance),
        "layers": rounded(view.layers),
        "heads": rounded(view.heads),
        "maps": _map_data(view.maps),
        "attention": attention and [None if layer is None else rounded(layer) for layer in attention],
    }


def _map_data(maps: Sequence[Floats]) -> list[dict[str, Any]]:
    return [{"rows": rounded(np.atleast_2d(x)), "top": top} for x, top in zip(maps, media.scales(maps), strict=True)]


def _data_url(medium: media.Medium) -> str | None:
    if medium.preview is None:
        return None
    from PIL import Image

    image = Image.fromarray(medium.preview)
    image.thumbnail(_PREVIEW_SIZE)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _ticks(medium: media.Medium) -> list[float]:
    """Round times along a sound. None is so near its end that the label would stick out."""
    if medium.is_image:
        return []
    power = 10.0 ** math.floor(math.log10(medium.length / _MOST_TICKS))
    step = next(power * times for times in (1, 2, 5, 10) if power * times * _MOST_TICKS >= medium.length)
    return [step * index for index in range(math.ceil(0.9 * medium.length / step))]


def rounded(values: Floats) -> Any:
    """Four decimals, or as many more as keep four digits of the largest value."""
    return values.astype(np.float64).round(max(4, 3 - int(np.floor(np.log10(largest(values)))))).tolist()
