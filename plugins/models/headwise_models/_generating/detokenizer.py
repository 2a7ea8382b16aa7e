"""The text of new tokens, as they come."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from headwise_models._text.tokenizer import TextStream, Tokenizer

_OPEN_END = 3  # a space among so many last characters may yet be closed up by what follows


class NewToken(NamedTuple):
    """`text` is empty for an end-of-text token, and while a character is unfinished."""

    id: int
    text: str


class Detokenizer:
    """For the tokens after the ids `before`. `silent_ids` add no text.

    Attributes:
        has_stopped: once a token completes one of `stop_strings`, which may start in what came before.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        before: Sequence[int],
        silent_ids: Collection[int],
        stop_strings: Sequence[str] = (),
    ) -> None:
        self._tokenizer, self._ids, self._silent, self._stops = tokenizer, before, silent_ids, stop_strings
        self._stream = None if tokenizer is None else TextStream(tokenizer, before)
        self._before = tokenizer.decode(before, clean_up=False) if stop_strings and tokenizer else ""
        self._untidy, self.has_stopped = "", False

    def add(self, token: int, *, is_last: bool = False, is_eos: bool = False) -> NewToken:
        """The last token brings any text that was held back. An end-of-text token is last, and has none of its own."""
        if self._tokenizer is None or self._stream is None:
            return NewToken(token, "" if is_eos else f"<{token}>")
        text = "" if is_eos or token in self._silent else self._stream.add(token)
        if self._stops:
            whole, old = self._before + text + self._stream.pending(), len(self._before)
            self.has_stopped = any(stop in whole[max(0, old - len(stop) + 1) :] for stop in self._stops)
            self._before += text
        self._untidy += text
        if is_last or is_eos or self.has_stopped:
            self._untidy += self._stream.flush()
        elif self._tokenizer.clean_up_tokenization_spaces and " " in self._untidy[-_OPEN_END:]:
            return NewToken(token, "")
        text, self._untidy = self._tokenizer.clean_up_tokenization(self._untidy), ""
        return NewToken(token, text)

    def would_stop(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these new tokens completes a stop string. It changes nothing."""
        if not self._stops:
            return False
        trial = Detokenizer(self._tokenizer, [*self._ids, *tokens[:-1]], self._silent, self._stops)
        trial.add(tokens[-1])
        return trial.has_stopped
