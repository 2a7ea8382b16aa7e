"""A model's token ids, and the texts that they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from headwise import to_numpy
from headwise_models._errors import PromptError
from headwise_models._text.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True)
class Vocabulary:
    """`size` ids, of which the model reads at most `context_length` at a time. With no tokenizer, they have no text."""

    size: int
    context_length: int
    tokenizer: Tokenizer | None

    def check_ids(self, name: str, ids: object, *axes: str) -> NDArray[np.int64]:
        """An array of ids that has these axes, the last of which is the length."""
        host = to_numpy(ids)
        if host.size == 0:
            raise PromptError(f"{name} is empty")
        if host.dtype.kind == "U":
            raise PromptError(f"{name} must be token ids, got texts. A pair is given as explain(text, pair=other)")
        if host.dtype.kind not in "iu" or host.ndim != len(axes):
            raise PromptError(
                f"{name} must be integers of shape ({', '.join(axes)}), got {host.dtype} of shape {host.shape}"
            )
        if (outside := host[(host < 0) | (host >= self.size)]).size:
            raise PromptError(f"{name} has the id {outside[0]}, outside the vocabulary (0 to {self.size - 1})")
        if host.shape[-1] > self.context_length:
            raise self.too_long(name, f"{host.shape[-1]} tokens")
        return host.astype(np.int64)

    def from_ids(self, name: str, ids: object, after: Sequence[int] = ()) -> Tokens:
        checked = self.check_ids(name, ids, "L").tolist()
        return Tokens(checked, self.texts(checked, after))

    def tokenize(self, name: str, text: str, pair: str | None = None, *, add_special_tokens: bool = True) -> Tokens:
        tokenizer = self.tokenizer_for(name)
        for each in filter(None, (text, pair)):
            if tokenizer.exceeds(each, self.context_length):
                raise self.too_long(name, f"{len(each)} characters")
        tokens = tokenizer.tokenize(text, pair, add_special_tokens=add_special_tokens)
        self.check_ids(name, tokens.ids, "L")
        return tokens

    def continuation(self, name: str, text: str) -> Tokens:
        """The tokens of `text` when something comes before it.

        Tokenizers that put a space before every text would find two tokens in " Paris", and " Paris" in "Paris".
        """
        tokenizer = self.tokenizer_for(name)
        if tokenizer.exceeds(text, self.context_length):
            raise self.too_long(name, f"{len(text)} characters")
        alone = tokenizer.tokenize(text, add_special_tokens=False)
        anchor = tokenizer.encode("\n", add_special_tokens=False)
        ids, texts, *_ = tokenizer.tokenize("\n" + text, add_special_tokens=False)
        return Tokens(ids[len(anchor) :], texts[len(anchor) :]) if anchor and ids[: len(anchor)] == anchor else alone

    def texts(self, ids: Sequence[int], after: Sequence[int] = ()) -> list[str]:
        return [f"<{token}>" for token in ids] if self.tokenizer is None else self.tokenizer.token_texts(ids, after)

    def spellings(self, name: str, token: object, hint: str = "") -> tuple[int, ...]:
        """The ids that a target can mean. An id is exact, but a text may have lost its leading space."""
        if isinstance(token, Integral) and not isinstance(token, bool):
            if not 0 <= int(token) < self.size:
                raise PromptError(f"{name} is the id {token}, outside the vocabulary (0 to {self.size - 1})")
            return (int(token),)
        if not isinstance(token, str) or not token:
            raise PromptError(f"{name} must be a token id or the text of one token, got {token!r}")
        ids, texts, *_ = self.continuation(name, token)
        alone = self.tokenizer_for(name).encode(token, add_special_tokens=False)
        spaced = [] if token[0].isspace() else self.continuation(name, " " + token).ids
        if len(ids) == 1 or len(alone) == 1:
            found = dict.fromkeys(each[0] for each in (ids if len(ids) == 1 else alone, spaced) if len(each) == 1)
            return tuple(self.spellings(name, each)[0] for each in found)
        advice = "give one of these, or its id"
        if spaced:
            advice = f"a word inside a sentence has a leading space: {' ' + token!r} is "
            advice += "one token" if len(spaced) == 1 else "split too"
        raise PromptError(f"{name} {token!r} is {len(ids)} tokens, {texts} with ids {ids}, not one; {advice}{hint}")

    def tokenizer_for(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(
                f"{name} is text, but this checkpoint has no tokenizer.json; load it with the tokenizer= (--tokenizer) "
                "of the model it was trained from, or give token ids"
            )
        return self.tokenizer

    def too_long(self, name: str, size: str) -> PromptError:
        return PromptError(
            f"{name} has {size}, more than the model's context of {self.context_length} tokens; shorten it"
        )
