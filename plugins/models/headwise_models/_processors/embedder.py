"""Prepares a text for an embedder, as sentence-transformers does."""

import warnings
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise_models._arrays import Flags
from headwise_models._checkpoints.sentence_settings import SentenceSettings
from headwise_models._errors import PromptError
from headwise_models._inputs import ModelInput
from headwise_models._processors.text import Prompt, TextProcessor, as_messages
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.tokenizer import Tokenizer, Tokens


class EmbedderProcessor(TextProcessor):
    """Ids are taken as they are. Every token has the first type, even after a separator.

    Attributes:
        max_seq_length: a longer text is cut.
    """

    def __init__(self, vocabulary: Vocabulary, settings: SentenceSettings) -> None:
        super().__init__(vocabulary)
        self.settings, self.arguments, tokenizer = settings, ("prompt_name",), vocabulary.tokenizer
        stated = None if tokenizer is None else tokenizer.config.get("model_max_length")
        usual = stated if isinstance(stated, int | float) and stated > 0 else vocabulary.context_length
        self.max_seq_length = int(min(settings.max_seq_length or usual, vocabulary.context_length))
        if settings.do_lower_case and tokenizer is not None:
            from tokenizers.normalizers import Lowercase, Sequence

            inner = tokenizer.backend_tokenizer
            inner.normalizer = Sequence([Lowercase(), *([] if inner.normalizer is None else [inner.normalizer])])

    def __call__(self, prompt: Prompt, *, prompt_name: str | None = None, **_: Any) -> ModelInput:
        prompts, chosen = self.settings.prompts, prompt_name or self.settings.default_prompt_name
        if chosen is not None and chosen not in prompts:
            raise ConfigError(f"prompt_name {chosen!r} is not among this checkpoint's, which are {list(prompts)}")
        if as_messages(prompt, False):
            raise PromptError("an embedder takes a plain text, not a conversation")
        if not isinstance(prompt, str):
            return super().__call__(prompt)
        return ModelInput.of(self._after("" if chosen is None else prompts[chosen], prompt))

    def _after(self, prefix: str, text: str) -> Tokens:
        tokenizer = self.vocabulary.tokenizer_for("the text")
        tokens = tokenizer.tokenize(self._enough_of(prefix + text, tokenizer))
        offsets = np.maximum(np.array(tokens.spans(), int).reshape(-1, 2) - len(prefix), 0).tolist()
        added = tokens.is_template or []
        given = [flag or end == 0 for flag, (_, end) in zip(added, offsets, strict=True)]
        tokens = tokens._replace(is_template=given, offsets=[(start, end) for start, end in offsets])
        tokens = self._truncated(tokens, ~np.array(added, bool), tokenizer)
        self.vocabulary.check_ids("the text", tokens.ids, "L")
        if prefix and not self.settings.include_prompt:
            alone = tokenizer.encode(prefix)
            tokens = tokens._replace(unpooled=len(alone) - bool({*alone[-1:]} & {*tokenizer.all_special_ids}))
            if tokens.unpooled >= len(tokens.ids):
                raise PromptError(f"the text has no token left to pool after the checkpoint's prompt {prefix!r}")
        return tokens

    def _enough_of(self, text: str, tokenizer: Tokenizer) -> str:
        """A huge text's start, which has all the tokens that will be kept."""
        size = 1 << 17
        while size < len(text) and tokenizer.config.get("truncation_side") != "left":
            if tokenizer.exceeds(text[:size], self.max_seq_length):
                return text[:size]
            size *= 4
        return text

    def _truncated(self, tokens: Tokens, written: Flags, tokenizer: Tokenizer) -> Tokens:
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
