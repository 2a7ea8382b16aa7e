"""How numbers and a user's text are written inside a sentence."""

import math
import unicodedata
from collections.abc import Sequence

from headwise._internal.services import printable

_LONGEST = 80
_ISOLATE, _END = "\u2068", "\u2069"


def percent(probability: float) -> str:
    """It takes the digits that keep a probability from reading as 0% or 100%."""
    gap = min(probability, 1 - probability)
    if gap < 1e-6:
        return ">99.9999%" if probability > 0.5 else f"{probability:.1e}" if probability else "<1e-300"
    return f"{probability:.{1 if gap >= 0.001 else -1 - math.floor(math.log10(gap))}%}"


def number(value: float) -> str:
    """Three decimals, or three digits of a small one."""
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.3f}"


def is_right_to_left(line: str) -> bool:
    """By its first letter, as a browser decides."""
    return next((kind for kind in map(unicodedata.bidirectional, line) if kind in ("L", "R", "AL")), "L") != "L"


def isolated(text: str) -> str:
    """Right-to-left text is fenced in, or it would draw the numbers and marks beside it into its own order."""
    runs_left = any(unicodedata.bidirectional(character) in ("R", "AL", "AN") for character in text)
    return f"{_ISOLATE}{text}{_END}" if runs_left else text


def unfenced(sentence: str) -> str:
    """For a terminal or a plot, which may show the fences of `isolated`."""
    return sentence.replace(_ISOLATE, "").replace(_END, "")


def quoted(text: str, *, exact: bool = False) -> str:
    """Without the spaces around it, unless `exact`."""
    text = text if exact else text.strip(" ") or text
    return f"\u201c{isolated(printable(text if len(text) <= _LONGEST else text[: _LONGEST - 1] + '…'))}\u201d"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
