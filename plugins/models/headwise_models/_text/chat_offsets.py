"""Finds the user's own characters in what a chat template wrote."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise, takewhile

import numpy as np
from numpy.typing import NDArray

from headwise_models._text.tokenizer import Tokens

_MARKS = re.compile(r"(HEADWISE_(?:OPENS|CLOSES)_\d+_)")


def with_offsets(tokens: Tokens, contents: Sequence[str], render: Callable[[list[str]], str]) -> Tokens:
    """Give `offsets` and `is_template` to the tokens of `render(contents)`. Offsets count through all the contents."""
    text = "".join(tokens.texts)
    origin, offsets, is_template = _origins(text, contents, render), list[tuple[int, int]](), list[bool]()
    following = sum(map(len, contents))
    for start, end in reversed(list(pairwise(accumulate(map(len, tokens.texts), initial=0)))):
        own = (places := origin[start:end])[places >= 0]
        offsets.append((int(own.min()), int(own.max()) + 1) if own.size else (following, following))
        is_template.append(not own.size if end > start else bool(origin[max(start - 1, 0)] < 0))
        following = offsets[-1][0]
    return tokens._replace(offsets=offsets[::-1], is_template=is_template[::-1])


def _origins(text: str, contents: Sequence[str], render: Callable[[list[str]], str]) -> NDArray[np.int64]:
    """For each character of `text`, its place in the joined contents, or -1."""
    cores = [content.strip() for content in contents]  # many templates trim a message
    marks = {} if all(text.count(core) == 1 for core in cores if core) else _marks(text, contents, render)
    origin, done, before = np.full(len(text), -1), 0, 0
    for index, (content, core) in enumerate(zip(contents, cores, strict=True)):
        opens, closes = (marks.get(f"HEADWISE_{side}_{index}_") for side in ("OPENS", "CLOSES"))
        low = opens if opens is not None else 0 if text.count(core) == 1 else done
        if core and (opens is not None or closes is not None or core in text[low:]):
            for start, source, size in _copies(content, text, low, len(text) if closes is None else closes):
                origin[start : start + size], done = before + source + np.arange(size), start + size
        before += len(content)
    return origin


def _marks(text: str, contents: Sequence[str], render: Callable[[list[str]], str]) -> dict[str, int]:
    """Render again with a mark at each end of each message, and say where in `text` the marks would stand."""
    marked = [
        content.replace(core, f"HEADWISE_OPENS_{index}_{core}HEADWISE_CLOSES_{index}_", 1) if core else content
        for index, (content, core) in enumerate((content, content.strip()) for content in contents)
    ]
    parts = _MARKS.split(render(marked))
    if "".join(parts[::2]) != text:  # the template reads the messages, and the marks have changed its mind
        return {}
    return dict(zip(parts[1::2], accumulate(map(len, parts[::2])), strict=False))


def _copies(content: str, text: str, low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """(place in `text`, place in `content`, length) of each stretch of a message that lies between low and high."""
    core = content.strip()
    if (start := text.find(core, low, high)) >= 0:
        source, end = content.index(core), start + len(core)
        lead = _shared(content[:source][::-1], text[:start][::-1])
        trail = _shared(content[source + len(core) :], text[end:])
        yield start - lead, source - lead, lead + len(core) + trail
        return
    words = [re.findall(r"\w+|\W", side) for side in (text[low:high], content)]  # the template has rewritten it
    ours, theirs = (list(accumulate(map(len, side), initial=0)) for side in words)
    for first, other, count in SequenceMatcher(None, words[0], words[1]).get_matching_blocks()[:-1]:
        yield low + ours[first], theirs[other], ours[first + count] - ours[first]


def _shared(first: str, second: str) -> int:
    """How many characters two texts have in common at their starts."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))
