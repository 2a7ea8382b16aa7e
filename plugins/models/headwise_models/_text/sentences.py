"""Finds the sentences of a text, and the sentence of each token."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise_models._text.tokenizer import Tokens
from headwise_models._text.words import character_starts

Span: TypeAlias = tuple[int, int]
# sentencex finds the sentences. These mend where it errs, as at an item of a list or after (an aside.)
_MISSED_END = re.compile(r"\n(?=[ \t]*([-*\u2022]|\d+[.)])\s)|(?<=[a-z]{3}[.!?]\))\s+(?=[A-Z(])")
_NOTES = re.compile(r"(\[[^\[\]]{1,30}\]|(?<=\]):\d+)*")  # as in "It is old.[citation needed]"
_FALSE_END = re.compile(  # the cut is at \0
    r"\b(?i:approx|vol|eqs?|ch|sec|refs?|tab)\.\s+\0[\d(\[]"
    r"|\b[\u0430-\u044f]{1,2}\.\s+\0[\u0430-\u044f]"  # a Cyrillic abbreviation
    r"|(^|\n)\s*\d{1,2}\.[ \t]+\0"  # the number of an item
)


def sentence_spans(text: str) -> list[Span]:
    """The characters of each sentence, without the spaces around it. A line break alone ends none."""
    import sentencex

    cuts = [0]
    for start, end in pairwise([0, *(match.end() for match in _MISSED_END.finditer(text)), len(text)]):
        for sentence in filter(None, map(str.strip, sentencex.segment("en", text[start:end]))):
            found = text.index(sentence, start)
            start = found + len(sentence)
            if found and not text[found - 1].isspace() and (notes := _NOTES.match(text, found)):
                found = notes.end()
            if not _FALSE_END.search(f"{text[max(found - 12, 0) : found]}\0{text[found : found + 1]}"):
                cuts.append(max(found, cuts[-1]))
    parts = ((text[start:end], start, end) for start, end in pairwise([*cuts, len(text)]))
    return [(end - len(part.lstrip()), start + len(part.rstrip())) for part, start, end in parts if part.strip()]


def owners(tokens: Tokens, spans: Sequence[Span]) -> NDArray[np.intp]:
    """For each token, the index of the span that has its first visible character, or -1. The spans are in order."""
    firsts = character_starts(tokens.texts)  # a token with no text goes with the character that it is a part of
    ends = np.array(tokens.spans())[:, 1]
    places = ends - [len(text.lstrip()) or 1 for text in tokens.texts]
    for first, end in pairwise([*firsts, len(places)]):
        places[first:end] = next((places[i] for i in range(first, end) if tokens.texts[i]), places[first])
    starts, ends = np.transpose(spans)
    found = np.searchsorted(starts, places, side="right") - 1
    return np.where((places < ends[found]) & ~np.array(tokens.is_template or False), found, -1)
