"""Finds the token that a user points at."""

import re
from bisect import bisect_right
from numbers import Integral

import numpy as np

from headwise_models._errors import PromptError
from headwise_models._text.tokenizer import Tokens
from headwise_models._text.words import cuts_a_word, word_starts


def token_at(tokens: Tokens, at: object) -> int:
    """`at` is a token's index, or whole words of the user's text, which stand for their first token."""
    count = len(tokens.ids)
    if isinstance(at, Integral) and not isinstance(at, bool):
        if not -count <= int(at) < count:
            raise PromptError(f"at is the index {at}, outside the prompt's tokens (0 to {count - 1})")
        return int(at) % count
    if not isinstance(at, str) or not at.strip():
        raise PromptError(f"at must be a word of the prompt or the index of a token, got {at!r:.200}")
    text, ends = "".join(tokens.texts), np.cumsum([len(each) for each in tokens.texts])
    words, found = word_starts(tokens.texts), []
    for match in re.finditer(re.escape(at.strip()), text):
        index = int(np.searchsorted(ends, match.start(), side="right"))
        if not cuts_a_word(text, match.span()) and not (tokens.is_template and tokens.is_template[index]):
            # A word's space may be a token by itself, and is then its first.
            first = words[bisect_right(words, index) - 1]
            found.append(index if "".join(tokens.texts[first:index]).strip() else first)
    if not found:
        raise PromptError(f"at {at!r:.200} is not a word of the prompt; letter case counts")
    if len(found) > 1:
        raise PromptError(f"at {at!r:.200} is in the prompt {len(found)} times; {choose_index(found)}")
    return found[0]


def choose_index(indices: list[int]) -> str:
    return f"give one of the tokens {str(indices[:20])[1:-1]} as at, which is --at-index on the command line"
