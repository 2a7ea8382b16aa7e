"""Prompts for a model that has no tokenizer: the tokens of a list, or vectors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tokenizers

from headwise import ConfigError, to_numpy
from headwise_models._errors import PromptError
from headwise_models._inputs import ModelInput, TextSegment
from headwise_models._processors.base import Processor
from headwise_models._processors.text import TextProcessor
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True)
class ListedVocabulary(Vocabulary):
    """A text is split into characters if each token is one, and otherwise at spaces. `pattern` matches a token."""

    pattern: str

    @classmethod
    def of(cls, tokens: Sequence[str], context_length: int) -> Self:
        if len(ids := {text: index for index, text in enumerate(tokens)}) < len(tokens):
            raise ConfigError(f"tokens has {next(t for i, t in enumerate(tokens) if ids[t] != i)!r:.80} twice")
        backend, pattern = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids)), r"\s*\S+"
        if all(len(text) == 1 for text in tokens):
            backend.decoder, pattern = tokenizers.decoders.Fuse(), r"(?s)." if " " in ids else r"\s*\S"
        return cls(len(tokens), context_length, Tokenizer(backend, copy=False), pattern)

    def tokenize(self, name: str, text: str, pair: str | None = None, *, add_special_tokens: bool = True) -> Tokens:
        texts = re.findall(self.pattern, text.rstrip() if "S" in self.pattern else text)
        ids = [self._id(name, piece) for piece in texts]
        return Tokens(self.check_ids(name, ids, "L").tolist(), texts)

    def spellings(self, name: str, token: object, hint: str = "") -> tuple[int, ...]:
        return (self._id(name, token),) if isinstance(token, str) else super().spellings(name, token)

    def _id(self, name: str, text: str) -> int:
        find = self.tokenizer_for(name).token_to_id
        for spelling in (text.encode(errors="replace").decode(), text.strip().encode(errors="replace").decode()):
            if (found := find(spelling)) is not None and spelling in text:
                return found
        raise PromptError(f"{name} has {text.strip() or text!r:.80}, which is not among the model's tokens")


class ListedProcessor(TextProcessor):
    def answers(self, name: str, answer: str | Sequence[int], prompt: ModelInput) -> list[Tokens]:
        """A text has one spelling."""
        ids = self.vocabulary.tokenize(name, answer).ids if isinstance(answer, str) else answer
        return super().answers(name, ids, prompt)


class VectorProcessor(Processor):
    """A prompt is an array (L, width). `tokens` names its rows; by default they show their indices."""

    arguments = ("tokens",)

    def __init__(self, width: int, context_length: int, example_length: int) -> None:
        self._width, self._context_length, self._example_length = width, context_length, example_length

    def __call__(self, prompt: Any, *, tokens: Sequence[str] | None = None, **_: Any) -> ModelInput:
        x = np.asarray(prompt) if isinstance(prompt, str | None) else to_numpy(prompt)
        if x.dtype.kind not in "biuf" or x.ndim != 2 or x.shape[1] != self._width or not len(x):
            raise PromptError(
                f"the prompt must be numbers of shape (L, {self._width}), got {x.dtype} of shape {x.shape}"
            )
        if not np.isfinite(x).all():
            raise PromptError("the prompt holds NaN or infinity")
        if len(x) > self._context_length:
            raise PromptError(
                f"the prompt has {len(x)} tokens, more than the model's context of {self._context_length}"
            )
        names = [f"<{index}>" for index in range(len(x))] if tokens is None else listed_texts("tokens", tokens, len(x))
        texts = [" " * bool(index) + name for index, name in enumerate(names)]
        vectors = x[None].astype(np.result_type(x.dtype, np.float32))
        return ModelInput((TextSegment(Tokens(list(range(len(x))), texts)),), {"inputs_embeds": vectors})

    def example(self) -> ModelInput:
        return self(np.ones((self._example_length, self._width)))

    def is_one_prompt(self, prompts: Any) -> bool:
        if isinstance(prompts, list | tuple) and prompts:
            return isinstance(prompts[0], str) or to_numpy(prompts[0]).ndim < 2
        return bool(getattr(prompts, "ndim", 0) < 3)


def listed_texts(name: str, texts: Any, count: int) -> list[str]:
    """A text stands for its characters."""
    if not hasattr(texts, "__getitem__") or len(texts) != count or not all(isinstance(x, str) and x for x in texts):
        raise ConfigError(f"{name} must be a list of {count} texts, got {texts!r:.200}")
    return [*map(str, texts)]
