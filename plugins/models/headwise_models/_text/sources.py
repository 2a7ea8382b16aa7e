"""The prompts of an encoder-decoder: the source's tokens, of type 0, and then the decoder's, of type 1."""

from collections.abc import Sequence
from dataclasses import dataclass

from headwise_models._text.chat import TemplateArgs
from headwise_models._text.prompts import Prompt, Vocabulary
from headwise_models._text.tokenizer import Tokens


@dataclass(frozen=True)
class SourceVocabulary(Vocabulary):
    """`opening` is the decoder's start token, and the token that the checkpoint forces after it, if any."""

    @property
    def unspoken(self) -> list[int]:
        """What the tokenizer puts before every text. A model learns to write it first, but it is no part of a reply."""
        if self.tokenizer is None:
            return []
        tokens = self.tokenizer.tokenize("a")
        return tokens.ids[: (tokens.is_template or [False]).index(False)]

    def prompt(self, prompt: Prompt | Tokens, chat: bool = False, template_args: TemplateArgs = None) -> Tokens:
        source = super().prompt(prompt, chat, template_args)
        if isinstance(prompt, Tokens) and prompt.types is not None:
            return prompt
        count = len(self.opening)
        opening = Tokens(list(self.opening), self.texts(self.opening), is_template=[True] * count)
        return source.followed_by(opening)._replace(types=[0] * len(source.ids) + [1] * count, is_chat=source.is_chat)

    def answer(self, answer: str | Sequence[int], prompt: Tokens) -> Tokens:
        """Ids are as `generate` gives them, so a forced first token, which the prompt has already, is dropped."""
        written, before = sides(prompt)[1], self.unspoken
        if isinstance(answer, str):
            ids, texts, *_ = self._tokenizer("the answer").tokenize(
                self._short_enough("the answer", answer), add_special_tokens=False
            )
            self.ids("the answer", ids, "L")
            missing = before if len(written) == 1 else []
            ids, texts = missing + ids, [""] * len(missing) + texts
        else:
            ids, forced = self.ids("the answer", answer, "L").tolist(), written[1:]
            ids = ids[len(forced) :] if ids[: len(forced)] == forced and ids != forced else ids
            texts = ["" if token in before else text for token, text in zip(ids, self.texts(ids), strict=True)]
        if len(written) + len(ids) - 1 > self.context_length:  # the last token is never fed back
            raise self._too_long("the answer", f"{len(written) + len(ids) - 1} tokens")
        return Tokens(ids, texts)


def sides(tokens: Tokens) -> tuple[list[int], list[int]]:
    """The ids of the source, and those of the decoder."""
    length = (tokens.types or []).index(1)
    return tokens.ids[:length], tokens.ids[length:]
