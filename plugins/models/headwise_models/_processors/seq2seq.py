"""The processor of an encoder-decoder: a source, and then the tokens with which its decoder starts."""

from collections.abc import Sequence
from typing import Any

from headwise_models._inputs import ModelInput
from headwise_models._processors.text import Prompt, TextProcessor
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.chat import ChatTemplate
from headwise_models._text.tokenizer import Tokens


class Seq2SeqProcessor(TextProcessor):
    """`decoder_prompt` is the decoder's start token, and any that the checkpoint forces after it."""

    def __init__(self, vocabulary: Vocabulary, chat_template: ChatTemplate | None, decoder_prompt: Sequence[int]):
        super().__init__(vocabulary, chat_template)
        self.decoder_prompt = list(decoder_prompt)

    def __call__(self, prompt: Prompt, **arguments: Any) -> ModelInput:
        return self.with_decoder_prompt(super().__call__(prompt, **arguments), self.decoder_prompt)

    def with_decoder_prompt(self, source: ModelInput, ids: list[int]) -> ModelInput:
        return source.followed_by(Tokens(ids, self.vocabulary.texts(ids), is_template=[True] * len(ids)), decoder=True)

    @property
    def silent_ids(self) -> list[int]:
        """What the tokenizer puts before every text. A model learns to write it first."""
        if self.vocabulary.tokenizer is None:
            return []
        tokens = self.vocabulary.tokenizer.tokenize("a")
        return tokens.ids[: (tokens.is_template or [False]).index(False)]

    def answers(self, name: str, answer: str | Sequence[int], prompt: ModelInput) -> list[Tokens]:
        """Ids are as `generate` gives them, so a forced first token, which the prompt has already, is dropped."""
        vocabulary, written, silent = self.vocabulary, prompt.decoder_input_ids, self.silent_ids
        if isinstance(answer, str):
            ids, texts, *_ = vocabulary.tokenize(name, answer, add_special_tokens=False)
            missing = silent if len(written) == 1 else []
            ids, texts = missing + ids, [""] * len(missing) + texts
        else:
            ids, forced = vocabulary.check_ids(name, answer, "L").tolist(), written[1:]
            ids = ids[len(forced) :] if ids[: len(forced)] == forced and ids != forced else ids
            texts = ["" if token in silent else text for token, text in zip(ids, vocabulary.texts(ids), strict=True)]
        if len(written) + len(ids) - 1 > vocabulary.context_length:  # the last token is never fed back
            raise vocabulary.too_long(name, f"{len(written) + len(ids) - 1} tokens")
        return [Tokens(ids, texts)]
