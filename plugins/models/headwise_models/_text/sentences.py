"""Finds the sentences of a text, and the sentence of each token."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise_models._text.tokenizer import Tokens

Span: TypeAlias = tuple[int, int]
_CLOSERS = "\"')\\]\u2019\u201d\u00bb\u300d\u300f"
_BREAK = re.compile(
    rf"(?P<stop>[.!?\u2026\u061f\u0964][{_CLOSERS}]*)\s+"  # a stop, and then a space
    rf"|[\u3002\uff01\uff1f]+[{_CLOSERS}]*"  # the stops of scripts that have no spaces
    r"|\n[ \t\r]*(\n|(?=([-*\u2022]|\d+[.)])\s))"  # an empty line, or an item of a list
)
# An initial, a title, or the number of an item.
_NO_END = re.compile(r"(\b([^\W\d_]|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|No|Gen|Rev|Fig|vs|ca)|(^|\n)\s*\d{1,2})\.$")


def sentence_spans(text: str) -> list[Span]:
    """The characters of each sentence, without the spaces around it. A line break alone ends none."""
    spans, start = [], 0
    for match in [*_BREAK.finditer(text), None]:
        end = len(text) if match is None else match.end()
        if match is not None and match["stop"]:
            before = text[max(start, match.start() - 8) : match.end("stop")]
            if text[end : end + 1].islower() or _NO_END.search(before):
                continue
        if (part := text[start:end]).strip():
            spans.append((end - len(part.lstrip()), start + len(part.rstrip())))
        start = end
    return spans


def owners(tokens: Tokens, spans: Sequence[Span]) -> NDArray[np.intp]:
    """For each token, the index of the span that has its first visible character, or -1. The spans are in order."""
    places = np.array(
        [
            end - len(text.lstrip()) if text.strip() else end - 1  # an empty one is a later byte of a character
            for text, (_, end) in zip(tokens.texts, tokens.spans(), strict=True)
        ]
    )
    starts, ends = np.transpose(spans)
    found = np.searchsorted(starts, places, side="right") - 1
    return np.where((places < ends[found]) & ~np.array(tokens.is_template or False), found, -1)
