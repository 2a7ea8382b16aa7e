"""Prepares a text for an embedder, as sentence-transformers does."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise_models._checkpoints.sentence_settings import SentenceSettings
from headwise_models._errors import PromptError
from headwise_models._text.chat import TemplateArgs
from headwise_models._text.prompts import Prompt, Vocabulary
from headwise_models._text.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True)
class EmbedderVocabulary(Vocabulary):
    settings: SentenceSettings = field(default_factory=SentenceSettings)

    def __post_init__(self) -> None:
        if self.settings.do_lower_case and self.tokenizer is not None:
            from tokenizers.normalizers import Lowercase, Sequence

            inner = self.tokenizer.backend_tokenizer
            inner.normalizer = Sequence([Lowercase(), *([] if inner.normalizer is None else [inner.normalizer])])

    @property
    def max_seq_length(self) -> int:
        stated = None if self.tokenizer is None else self.tokenizer.config.get("model_max_length")
        usual = stated if isinstance(stated, int | float) and stated > 0 else self.context_length
        return int(min(self.settings.max_seq_length or usual, self.context_length))

    def prefix(self, name: str, prompt_name: str | None) -> str:
        """The text that goes before each of the user's. `name` is the argument that chose it."""
        prompts, chosen = self.settings.prompts, prompt_name or self.settings.default_prompt_name
        if chosen is not None and chosen not in prompts:
            raise ConfigError(f"{name} {chosen!r} is not among this checkpoint's prompts, which are {list(prompts)}")
        return "" if chosen is None else prompts[chosen]

    def prompt(self, prompt: Prompt | Tokens, chat: bool = False, template_args: TemplateArgs = None) -> Tokens:
        if chat or template_args:
            return super().prompt(prompt, chat, template_args)
        return self.after(self.prefix("prompt_name", None), prompt)

    def after(self, prefix: str, text: Prompt | Tokens, name: str = "the prompt") -> Tokens:
        """Ids are taken as they are. Every token has the first type, even after a separator."""
        if not isinstance(text, str):
            return super().prompt(text)
        if not text.strip():
            raise PromptError(f"{name} is empty")
        tokenizer = self._tokenizer(name)
        tokens = tokenizer.tokenize(prefix + text)
        offsets = np.maximum(np.array(tokens.spans(), int).reshape(-1, 2) - len(prefix), 0).tolist()
        added = tokens.is_template or []
        given = [flag or end == 0 for flag, (_, end) in zip(added, offsets, strict=True)]
        tokens = tokens._replace(is_template=given, offsets=[(start, end) for start, end in offsets])
        tokens = self._cut(tokens, ~np.array(added, bool), tokenizer)
        self.ids(name, tokens.ids, "L")
        if prefix and not self.settings.include_prompt:
            alone, added_tokens = tokenizer.encode(prefix), tokenizer.added_tokens_decoder
            is_closed = any(token in added_tokens and added_tokens[token].special for token in alone[-1:])
            tokens = tokens._replace(unpooled=len(alone) - is_closed)
            if tokens.unpooled >= len(tokens.ids):
                raise PromptError(f"{name} has no token left to pool after the checkpoint's prompt {prefix!r}")
        return tokens

    def _cut(self, tokens: Tokens, written: NDArray[np.bool_], tokenizer: Tokenizer) -> Tokens:
        if (excess := len(tokens.ids) - self.max_seq_length) <= 0:
            return tokens
        side = "left" if tokenizer.config.get("truncation_side") == "left" else "right"
        warnings.warn(
            f"a text is cut on the {side} to this checkpoint's max_seq_length of {self.max_seq_length} tokens, as "
            "sentence-transformers cuts it",
            stacklevel=2,
        )
        from_edge = np.cumsum(written) if side == "left" else np.cumsum(written[::-1])[::-1]
        return tokens.only(~written | (from_edge > excess))
