"""Checks prompts and targets, and turns them into token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, to_numpy
from headwise_models._errors import PromptError
from headwise_models._text.chat import ChatTemplate, Messages, TemplateArgs
from headwise_models._text.segments import Segments
from headwise_models._text.tokenizer import Tokenizer, Tokens

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]] | Messages
_Asked = TypeVar("_Asked")


@dataclass(frozen=True)
class Vocabulary:
    size: int
    context_length: int
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None = None
    segments: Segments | None = None
    opening: Sequence[int] = ()  # what a decoder starts with after a source, and so what every prompt ends with

    def ids(self, name: str, ids: object, *axes: str) -> NDArray[np.int64]:
        """Check an array of ids that has these axes, the last of which is the length."""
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
            raise self._too_long(name, f"{host.shape[-1]} tokens")
        return host.astype(np.int64)

    def prompt(self, prompt: Prompt | Tokens, chat: bool = False, template_args: TemplateArgs = None) -> Tokens:
        """With `chat`, a text is a user's message. A prompt that has been through here is returned as it is."""
        if isinstance(prompt, Tokens):
            return prompt
        chat = chat or bool(template_args)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._conversation(prompt, template_args)
        if isinstance(prompt, str):
            if not prompt:
                raise PromptError("the prompt is empty")
            if chat:
                return self._conversation([{"role": "user", "content": prompt}], template_args)
            tokens = self._text(prompt, True)
        elif prompt is None or isinstance(prompt, float):
            raise PromptError(f"the prompt is {prompt}, as from an empty cell; it must be a text or token ids")
        elif chat:
            raise PromptError("chat needs a text or a list of messages, not token ids")
        else:
            ids = self.ids("the prompt", prompt, "L").tolist()
            tokens = Tokens(ids, self.texts(ids))
        return tokens if self.segments is None else tokens._replace(types=self.segments.of_prompt(tokens.ids))

    def pair(self, first: object, second: object) -> Tokens:
        """Two texts, with the special tokens and the types that the tokenizer gives a pair."""
        if not isinstance(first, str) or not isinstance(second, str):
            kinds = f"{type(first).__name__} and {type(second).__name__}"
            raise PromptError(f"the prompt and pair must be texts, got {kinds}; give a pair's token ids as one prompt")
        texts = self._short_enough("the prompt", first), self._short_enough("pair", second)
        tokens = self._tokenizer("pair").tokenize(*texts)
        self.ids("the prompt with its pair", tokens.ids, "L")
        types = None if self.segments is None else [min(kind, self.segments.second) for kind in tokens.types or ()]
        return tokens._replace(types=types)

    def answer(self, answer: str | Sequence[int], prompt: Tokens) -> Tokens:
        """The tokens of a continuation of `prompt`."""
        if isinstance(answer, str):
            tokens = self._within_text("the answer", self._short_enough("the answer", answer))
            self.ids("the answer", tokens.ids, "L")
        else:
            ids = self.ids("the answer", answer, "L").tolist()
            tokens = Tokens(ids, self.texts(ids, prompt.ids))
        if len(prompt.ids) + len(tokens.ids) - 1 > self.context_length:  # the last token is never fed back
            raise self._too_long("the prompt with its answer", f"{len(prompt.ids) + len(tokens.ids)} tokens")
        return tokens

    def texts(self, ids: Sequence[int], after: Sequence[int] = ()) -> list[str]:
        return [f"<{token}>" for token in ids] if self.tokenizer is None else self.tokenizer.token_texts(ids, after)

    def text(self, token: int, after: Sequence[int]) -> str:
        return self.texts([token], after)[0]

    def token(self, name: str, token: int | str) -> int:
        """The id of a target, which is one id or the text of one token."""
        if isinstance(token, Integral) and not isinstance(token, bool):
            if not 0 <= int(token) < self.size:
                raise PromptError(f"{name} is the id {token}, outside the vocabulary (0 to {self.size - 1})")
            return int(token)
        if not isinstance(token, str) or not token:
            raise PromptError(f"{name} must be a token id or the text of one token, got {token!r}")
        tokenizer = self._tokenizer(name)
        ids, texts, *_ = self._within_text(name, self._short_enough(name, token))
        for spelling in (ids, tokenizer.encode(token, add_special_tokens=False)):
            if len(spelling) == 1:
                return self.token(name, spelling[0])
        hint = "give one of these, or its id"
        if not token.startswith(" "):
            spaced = "one token" if len(self._within_text(name, " " + token).ids) == 1 else "split too"
            hint = f"a word inside a sentence has a leading space: {' ' + token!r} is {spaced}"
        if name == "target" and self.chat_template is not None:  # only a model that generates has one
            hint += "; or explain them all with explain_answer, which is --answer on the command line"
        raise PromptError(f"{name} {token!r} is {len(ids)} tokens, {texts} with ids {ids}, not one; {hint}")

    def _conversation(self, messages: Messages, template_args: TemplateArgs) -> Tokens:
        if (template := self.chat_template) is None:
            raise PromptError("only a language model takes a conversation; give a plain text")
        tokens = self._text(template.render(messages, template_args), False)  # it writes the special tokens
        return template.with_offsets(tokens, messages, template_args)

    def _text(self, text: str, special_tokens: bool) -> Tokens:
        self._short_enough("the prompt", text)
        tokens = self._tokenizer("the prompt").tokenize(text, add_special_tokens=special_tokens)
        self.ids("the prompt", tokens.ids, "L")
        return tokens

    def _within_text(self, name: str, text: str) -> Tokens:
        """The tokens of `text` when something comes before it.

        Tokenizers that put a space before every text would find two tokens in " Paris", and " Paris" in "Paris".
        """
        tokenizer = self._tokenizer(name)
        alone = tokenizer.tokenize(text, add_special_tokens=False)
        anchor = tokenizer.encode("\n", add_special_tokens=False)
        ids, texts, *_ = tokenizer.tokenize("\n" + text, add_special_tokens=False)
        return Tokens(ids[len(anchor) :], texts[len(anchor) :]) if anchor and ids[: len(anchor)] == anchor else alone

    def _short_enough(self, name: str, text: str) -> str:
        if self._tokenizer(name).exceeds(text, self.context_length):
            raise self._too_long(name, f"{len(text)} characters")
        return text

    def _tokenizer(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(
                f"{name} is text, but this checkpoint has no tokenizer.json; load it with the tokenizer= (--tokenizer) "
                "of the model it was trained from, or give token ids"
            )
        return self.tokenizer

    def _too_long(self, name: str, size: str) -> PromptError:
        return PromptError(
            f"{name} has {size}, more than the model's context of {self.context_length} tokens; shorten it"
        )


class Question(NamedTuple):
    """A checked prompt, with its target and contrast if they were given.

    `position` is where the network's output is read. It counts from the end, so that pads do not move it.
    """

    tokens: Tokens
    target_id: int | None
    contrast_id: int | None
    position: int | slice = -1
    among: range = range(0)  # see `Ask`


def ask_each(
    ask: Callable[..., _Asked],
    prompts: Sequence[Any],
    targets: Sequence[Any] | None,
    contrasts: Sequence[Any] | None,
    **others: Sequence[Any] | None,
) -> list[_Asked]:
    """Call `ask(prompt, target, contrast)` for each row, with its entry of `others`. An error names its row."""
    if isinstance(prompts, str) or not hasattr(prompts, "__len__"):
        raise ConfigError(f"prompts must be a list of prompts, got a {type(prompts).__name__}; for one, use explain")
    count, questions = len(prompts), list[_Asked]()
    for name, values in {"target": targets, "contrast": contrasts, **others}.items():
        if values is not None and (isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count):
            raise ConfigError(
                f"{name}s must be a list with one entry for each of the {count} prompts, got {values!r:.200}"
            )
    for row, prompt in enumerate(prompts):
        try:
            chosen = (None if given is None else given[row] for given in (targets, contrasts))
            named = {name: given[row] for name, given in others.items() if given is not None}
            questions.append(ask(prompt, *chosen, **named))
        except PromptError as error:
            raise PromptError(f"prompts[{row}]: {error}") from None
    return questions


def is_one_prompt(prompts: Any) -> bool:
    """A text, a list of ids and a list of messages are each one prompt."""
    if isinstance(prompts, str | Tokens) or not hasattr(prompts, "__len__") or not len(prompts):
        return True
    first = next(iter(prompts))
    is_number = getattr(first, "ndim", None) == 0 or not hasattr(first, "__len__")
    return isinstance(first, Mapping) or (is_number and not isinstance(first, str))


def left_padded(rows: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """(N, L) ids, and a mask that is true for the real ones. Every row ends in the last column."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
    ids = np.zeros(real.shape, np.int64)
    ids[real] = np.concatenate(rows)
    return ids, real
