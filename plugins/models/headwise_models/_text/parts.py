"""Finds the tokens of a part of a prompt, which is given by its text or by its characters."""

import re
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise_models._errors import PromptError
from headwise_models._text.words import character_starts, cuts_a_word

Flags: TypeAlias = NDArray[np.bool_]
Integers: TypeAlias = NDArray[np.integer[Any]]
_MOST_SHOWN = 6


def tokens_of_text(text: str, tokens: Sequence[str], within: Flags, own: Flags, offsets: Integers | None) -> Flags:
    """Of the places `within` that have `text`, one among the `own` tokens goes first, and then one of whole words."""
    whole, wanted = "".join(tokens), text.strip() or text
    if not wanted:
        raise PromptError("the text to look for is empty")
    ends = np.cumsum([len(token) for token in tokens])
    shown, ranked = np.stack([np.append(0, ends[:-1]), ends], axis=1), dict[tuple[bool, bool], list[tuple[int, int]]]()
    for match in re.finditer(re.escape(wanted), whole):
        first, last = np.searchsorted(ends, [match.start(), match.end() - 1], side="right")
        if within[first] and within[last]:
            rank = (not (own[first] or own[last]), cuts_a_word(whole, match.span()))
            ranked.setdefault(rank, []).append(match.span())
    if not ranked:
        raise PromptError(f"{text!r:.200} is not in the prompt; letter case and punctuation count")
    places = ranked[min(ranked)]
    found = [_overlapping(place, tokens, shown) for place in places[:_MOST_SHOWN]]
    if len(places) == 1:
        return found[0]
    spans = [] if offsets is None else [f"({offsets[hit].min()}, {offsets[hit].max()})" for hit in found]
    hint = f", or one of the spans {', '.join(spans)}" if spans else ""
    if len(set(spans)) < len(spans):  # each text of a pair has its own count
        hint = ", or the segment, 0 or 1"
    raise PromptError(f"{text!r:.200} is in the prompt {len(places)} times; give more of the text around it{hint}")


def tokens_of_span(span: Any, tokens: Sequence[str], within: Flags, offsets: Integers | None) -> Flags:
    edges = span.tolist() if isinstance(span, np.ndarray) else span
    if not (isinstance(edges, list | tuple) and len(edges) == 2 and all(isinstance(e, Integral) for e in edges)):
        raise PromptError(f"the part must be a text, or a span (start, end) of characters, got {span!r:.200}")
    if offsets is None:
        raise PromptError("this explanation was stored without offsets, so give the part as a text")
    (start, end), length = map(int, edges), int(offsets[within].max(initial=0))
    if not 0 <= start <= end <= length:
        raise PromptError(f"the span ({start}, {end}) does not lie within the text's {length} characters")
    if start < end <= (first := int(offsets[within & (offsets[:, 0] < offsets[:, 1]), 0].min(initial=length))):
        raise PromptError(f"the span ({start}, {end}) lies before the text that was read, which starts at {first}")
    return _overlapping((start, end), tokens, offsets) & within


def _overlapping(span: tuple[int, int], tokens: Sequence[str], offsets: Integers) -> Flags:
    """A word's leading space does not bring it in, and a token with no text goes with its character."""
    hit = np.zeros(len(tokens), bool)
    for index, (token, (start, end)) in enumerate(zip(tokens, offsets.tolist(), strict=True)):
        if token.strip() and end - start == len(token):
            start, end = end - len(token.lstrip()), start + len(token.rstrip())
        hit[index] = max(start, span[0]) < min(end, span[1])
    for first, end in pairwise([*character_starts(tokens), len(tokens)]):
        hit[[index for index in range(first, end) if not tokens[index]]] = hit[first:end].any()
    return hit
