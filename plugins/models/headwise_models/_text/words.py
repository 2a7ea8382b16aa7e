"""Groups tokens into whole characters, and into words.

The tokens' texts alone decide, so the same text has the same words under any tokenizer that cuts between them.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import regex

from headwise_models._text.tokenizer import Tokens

# Scripts that put no spaces between words. There, a token is the best guess at one.
_UNSPACED = r"\p{scx=Han}\p{Hiragana}\p{Katakana}\p{Line_Break=CJ}\p{Line_Break=SA}\u3031-\u3035\uff9e\uff9f"
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
_INVISIBLE = r"[[\p{Cc}\p{Cf}\p{Co}\ufffd]--[\s\u200b]]"  # such as a soft hyphen, and whatever else BERT drops
_GOES_WITH = rf"[\p{{M}}{_INVISIBLE}]*"
_BEFORE = rf"{_LETTER}{_GOES_WITH}"
_APOSTROPHE = r"['\u2019](?:(?<=\bO.)|(?!\p{Lu}\p{Ll}))"  # as in "don't" and "O'Brien", but not "l'Italie"
# Each of these matches at a place in a text, and takes up no characters.
_AMONG_LETTERS = regex.compile(rf"(?<={_BEFORE})(?={_GOES_WITH}{_LETTER}|\p{{M}})", regex.V1)
_IN_A_STEM = regex.compile(  # a word, up to any punctuation in it
    rf"{_AMONG_LETTERS.pattern}|(?<=\S)(?={_INVISIBLE})|(?<=(?:^|\s){_INVISIBLE}+)(?=\S)", regex.V1
)
_IN_A_WORD = regex.compile(
    rf"{_IN_A_STEM.pattern}|(?<={_BEFORE})(?={_APOSTROPHE}{_LETTER})|(?<={_BEFORE}{_APOSTROPHE})(?={_LETTER})"
    r"|(?<=\d)(?=[.,]\d)|(?<=\d[.,])(?=\d)",
    regex.V1,
)
_CHARACTER = regex.compile(r"\s|\X")  # an accent after a space starts a word
_SPECIAL = regex.compile(r"\s*(<\S+>|\[\S+\])")
_BLANK_START = regex.compile(rf"(?:\u200b*{_GOES_WITH}\s)*", regex.V1)
_BLANK_END = regex.compile(rf"(?r)(?:\s\u200b*{_GOES_WITH})*", regex.V1)
_REACH = 32  # characters that are looked at on each side of a place, so that time stays linear


def character_starts(tokens: Sequence[str]) -> list[int]:
    """The tokens that do not go on with the character before: by its bytes, an accent, or as part of an emoji.

    An empty token holds more bytes of the character before it. Where that has only one, it is the space that
    SentencePiece puts before a word, and goes with that word.
    """
    text = "".join(tokens)
    edges = {match.start() for match in _CHARACTER.finditer(text)}
    starts, before, previous = [0], 0, 0  # `before` is the last token that has any text
    for index, place in enumerate(accumulate(map(len, tokens[:-1])), 1):
        before = index - 1 if tokens[index - 1] else before
        if place in (previous, len(text)):
            continue
        last = tokens[before][-1]  # whitespace after a word's own characters lay between two tokens
        is_more_bytes = not tokens[index] and not last.isascii() and last.isspace() == tokens[before].isspace()
        if not is_more_bytes and (place in edges or _SPECIAL.fullmatch(tokens[before])):
            starts.append(index)
            previous = place
    return starts


def word_starts(tokens: Sequence[str]) -> list[int]:
    """The first token of each word. Punctuation is a word by itself, and a word keeps its leading space."""
    starts = character_starts(tokens)
    text, pieces = "".join(tokens), joined(tokens, starts)

    def is_start(place: int, before: str, after: str) -> bool:
        if _SPECIAL.fullmatch(before) or _SPECIAL.fullmatch(after):
            return True
        return after[0].isspace() if before == " " else not _matches(_IN_A_WORD, text, place)

    neighbours = zip(starts[1:], accumulate(map(len, pieces)), pairwise(pieces), strict=False)
    return [0, *(start for start, place, pair in neighbours if is_start(place, *pair))]


def word_span(tokens: Tokens, first: int, last: int) -> tuple[int, int]:
    """The characters (start, end) of the whole words that the tokens `first` to `last` touch, without outer spaces.

    They count in the text that those tokens come from. Punctuation is never added, so "Tesla" does not become
    "Tesla's". In a script without spaces, only a character is completed.
    """
    return _whole_words(tokens, first, last)[1]


def word_text(tokens: Tokens, first: int, last: int) -> str:
    """The characters in `word_span`."""
    return _whole_words(tokens, first, last)[0]


def _whole_words(tokens: Tokens, first: int, last: int) -> tuple[str, tuple[int, int]]:
    is_template, segments = tokens.is_template or [False] * len(tokens.ids), tokens.segments or [0] * len(tokens.ids)
    own = [index for index, segment in enumerate(segments) if segment == segments[first] and not is_template[index]]
    if not (touched := [place for place, index in enumerate(own) if first <= index <= last]):
        return "", tokens.spans()[first]
    texts = [tokens.texts[index] for index in own]
    starts, text = character_starts(texts), "".join(texts)
    places = list(accumulate(map(len, texts), initial=0))
    edges = [0, *(start for start in starts if not _matches(_IN_A_STEM, text, places[start])), len(own)]
    low, high = max(e for e in edges if e <= touched[0]), min(e for e in edges if e > touched[-1])
    start, end = visible_span(words := text[places[low] : places[high]])
    offset = tokens.spans()[own[high - 1]][1] - len(words)
    return words[start:end], (offset + start, offset + end)


def visible_span(text: str) -> tuple[int, int]:
    """Where `text` starts and ends, without the whitespace around it and the invisible characters among that."""
    start = _BLANK_START.match(text).end()
    return start, _BLANK_END.match(text, start).start()


def cuts_a_word(text: str, places: Iterable[int]) -> bool:
    """Whether any of these places in `text` lies among the letters or digits of a word."""
    return any(_matches(_AMONG_LETTERS, text, place) for place in places)


def splits_a_word(before: str, after: str) -> bool:
    """Whether two texts meet in the middle of a word."""
    return cuts_a_word(before + after, [len(before)])


def _matches(pattern: Any, text: str, place: int) -> bool:
    return bool(pattern.match(text[max(place - _REACH, 0) : place + _REACH], min(place, _REACH)))


def joined(tokens: Sequence[str], starts: Sequence[int]) -> list[str]:
    return ["".join(tokens[start:end]) for start, end in pairwise([*starts, len(tokens)])]
