"""Groups tokens into whole characters, and into words."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise

_JOINER = "\u200d"
_APOSTROPHES = "'\u2019"
# Scripts that put no spaces between words. There, a token is the best guess at one.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def character_starts(tokens: Sequence[str]) -> list[int]:
    """The tokens that do not go on with the character before: by its bytes, an accent, or as part of an emoji."""
    starts, before = [0], tokens[0]
    for index, text in enumerate(tokens[1:], 1):
        if text and not (before.endswith(_JOINER) or _modifies(text[0])):
            starts.append(index)
        before = text or before
    return starts


def word_starts(tokens: Sequence[str]) -> list[int]:
    """The first token of each word. Punctuation is a word by itself, and a word keeps its leading space."""
    starts = character_starts(tokens)
    neighbours = zip(starts[1:], pairwise(joined(tokens, starts)), strict=True)
    return [0, *(start for start, (before, text) in neighbours if not _same_word(before, text))]


def splits_a_word(before: str, after: str) -> bool:
    """Whether two texts meet in the middle of a word."""
    return _spells(before[-1]) and _spells(after[0])


def joined(tokens: Sequence[str], starts: Sequence[int]) -> list[str]:
    return ["".join(tokens[start:end]) for start, end in pairwise([*starts, len(tokens)])]


def _modifies(character: str) -> bool:
    is_mark = unicodedata.category(character).startswith("M")
    return is_mark or character == _JOINER or unicodedata.name(character, "").startswith("EMOJI MODIFIER")


def _same_word(before: str, text: str) -> bool:
    if before in ("", " "):
        return not text[0].isspace()
    rest = text[1:] if text[0] in _APOSTROPHES else text
    return bool(rest) and splits_a_word(before, rest)


def _spells(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not unicodedata.name(character, "").startswith(_UNSPACED)
