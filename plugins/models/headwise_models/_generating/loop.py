"""The loop that makes tokens. It knows a network only as a function from new ids to the next token's logits."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from headwise.services import progress
from headwise_models._generating.logit_rules import LogitRules
from headwise_models._generating.sampling import Sampler
from headwise_models._text.tokenizer import TextStream, Tokenizer

_OPEN_END = 3  # a space among so many last characters may yet be closed up by what follows


class NewToken(NamedTuple):
    """`text` is empty for an end-of-text token, and while a character is unfinished."""

    id: int
    text: str


@dataclass(frozen=True)
class Generation:
    """The new text and the new ids. An end-of-text token that stopped it is in `token_ids` alone."""

    text: str
    token_ids: list[int]


class Opening(NamedTuple):
    """The `ids` that a generation goes on from. After a `source`, which an encoder read, they are no part of its text.

    `unspoken` tokens add nothing to the text either.
    """

    ids: Sequence[int]
    source: Sequence[int] | None = None
    unspoken: Collection[int] = ()


def collected(tokens: Iterator[NewToken], count: int) -> Generation:
    new = []
    with progress("generating", count, unit="tokens") as step:
        for token in tokens:
            new.append(token)
            step()
    return Generation("".join(token.text for token in new), [token.id for token in new])


def new_tokens(
    advance: Callable[[list[int]], NDArray[Any]],
    opening: Opening,
    count: int,
    settings: Mapping[str, Any],
    sampler: Sampler,
    tokenizer: Tokenizer | None,
    *,
    ends: Collection[int],
    stop_at_end: bool = True,
) -> Iterator[NewToken]:
    """Yield up to `count` tokens that follow `opening`.

    Args:
        advance: takes the ids that it has not seen yet, and gives the logits (vocabulary,) on the host.
        settings: from `GenerationSettings.under`.
        ends: the end-of-text tokens.
    """
    start, source, unspoken = opening
    ids, pending, before = list(start), list(start), start if source is None else ()
    rules = LogitRules(settings, len(ids), count, start if source is None else source, ends)
    reply = None if tokenizer is None else _Reply(tokenizer, before, settings.get("stop_strings", []))
    deadline = time.monotonic() + settings.get("max_time", float("inf"))
    for remaining in reversed(range(count)):
        token = sampler.choose(rules(advance(pending), ids))
        if stop_at_end and token in ends:
            yield NewToken(token, "" if reply is None else reply.rest())
            return
        text = f"<{token}>" if reply is None else "" if token in unspoken else reply.add(token)
        if not remaining or time.monotonic() >= deadline or (reply is not None and reply.has_stopped):
            yield NewToken(token, text + ("" if reply is None else reply.rest()))
            return
        yield NewToken(token, text)
        ids.append(token)
        pending = [token]


class _Reply:
    """The text of the new tokens. `has_stopped` once a token completes a stop string, which may start in the prompt."""

    def __init__(self, tokenizer: Tokenizer, start: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stream, self._stops = tokenizer, TextStream(tokenizer, start), stops
        self._before, self._untidy = tokenizer.decode(start, clean_up=False) if stops else "", ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        text = self._stream.add(token)
        if self._stops:
            whole, old = self._before + text + self._stream.pending(), len(self._before)
            self.has_stopped = any(stop in whole[max(0, old - len(stop) + 1) :] for stop in self._stops)
            self._before += text
        self._untidy += text
        return (
            "" if self._tokenizer.clean_up_tokenization_spaces and " " in self._untidy[-_OPEN_END:] else self._release()
        )

    def rest(self) -> str:
        self._untidy += self._stream.flush()
        return self._release()

    def _release(self) -> str:
        text, self._untidy = self._tokenizer.clean_up_tokenization(self._untidy), ""
        return text
