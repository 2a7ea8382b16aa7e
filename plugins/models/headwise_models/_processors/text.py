"""The processor of texts, token ids, pairs and chats."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from headwise import ConfigError
from headwise._internal.checks import check_bools
from headwise_models._arrays import Integers
from headwise_models._errors import CheckpointError, PromptError
from headwise_models._inputs import ModelInput, TextSegment
from headwise_models._processors.base import Processor
from headwise_models._processors.token_types import TokenTypes
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.chat import ChatTemplate, Messages, TemplateArgs
from headwise_models._text.tokenizer import Tokens

Prompt: TypeAlias = str | Sequence[int] | Integers | Messages
# A model that scores a conversation reads it as it stands, with no reply opened or continued.
_AS_IT_STANDS = {"add_generation_prompt": False, "continue_final_message": False}


class TextProcessor(Processor):
    """Args:
    token_types: None for a model that generates, which takes no pair.
    example_ids: a prompt that the model can run on.
    max_pair_length: in tokens, if a pair may be longer than the context because it is read in windows.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        chat_template: ChatTemplate | None = None,
        token_types: TokenTypes | None = None,
        *,
        example_ids: Sequence[int] = (0, 0),
        max_pair_length: int | None = None,
    ) -> None:
        self.vocabulary, self.chat_template, self.token_types = vocabulary, chat_template, token_types
        self._example_ids = list(example_ids[: vocabulary.context_length])
        self._pairs = replace(vocabulary, context_length=max_pair_length or vocabulary.context_length)
        has_chats = token_types is None or (chat_template is not None and chat_template.exists)
        self.arguments = ("chat", "template_args") * has_chats + ("pair", "token_type_ids") * bool(token_types)

    def __call__(
        self,
        prompt: Prompt,
        *,
        chat: bool = False,
        template_args: TemplateArgs = None,
        pair: str | None = None,
        token_type_ids: Any = None,
        **_: Any,
    ) -> ModelInput:
        """With `chat`, a text is a user's message."""
        check_bools(chat=chat)
        chat = chat or bool(template_args)
        if prompt is None or isinstance(prompt, float):
            raise PromptError(f"the prompt is {prompt}, as from an empty cell; it must be a text or token ids")
        if isinstance(prompt, str) and not prompt:
            raise PromptError("the prompt is empty")
        if pair is not None:
            if chat:
                raise ConfigError("chat does not go with pair; give the two texts as messages")
            tokens = self._pair(prompt, pair)
        elif messages := as_messages(prompt, chat):
            return self.conversation(messages, template_args)
        elif isinstance(prompt, str):
            tokens = self.vocabulary.tokenize("the prompt", prompt)
        elif chat:
            raise PromptError("chat needs a text or a list of messages, not token ids")
        else:
            tokens = self.vocabulary.from_ids("the prompt", prompt)
        return ModelInput.of(self.token_types.added_to(tokens, token_type_ids) if self.token_types else tokens)

    def example(self) -> ModelInput:
        return self(self._example_ids, token_type_ids=0)

    def is_one_prompt(self, prompts: Any) -> bool:
        """A text, a list of ids and a list of messages are each one prompt."""
        if isinstance(prompts, str) or not hasattr(prompts, "__len__") or not len(prompts):
            return True
        first = next(iter(prompts))
        is_number = getattr(first, "ndim", None) == 0 or not hasattr(first, "__len__")
        return isinstance(first, Mapping) or (is_number and not isinstance(first, str))

    def conversation(self, messages: Messages, template_args: TemplateArgs) -> ModelInput:
        if (template := self.chat_template) is None:
            raise PromptError("only a model with a chat template takes a conversation; give a plain text")
        if self.token_types is not None:
            template_args = {**_AS_IT_STANDS, **(template_args or {})}
        text = template.render(messages, template_args)  # it writes the special tokens
        tokens = self.vocabulary.tokenize("the prompt", text, add_special_tokens=False)
        segment = TextSegment(template.with_offsets(tokens, messages, template_args))
        return ModelInput((segment,), messages=messages, template_args=template_args)

    def answers(self, name: str, answer: str | Sequence[int], prompt: ModelInput) -> list[Tokens]:
        """The ways to spell a continuation of `prompt`. Ids are exact, but a text may have lost its leading space."""
        vocabulary = self.vocabulary
        if not isinstance(answer, str):
            found = [vocabulary.from_ids(name, answer, prompt.tokens.ids)]
        elif (reply := self._as_reply(name, answer, prompt)) is not None:
            found = [reply]
        else:
            may_lack_space = answer[:1].isalnum() and not "".join(prompt.tokens.texts[-4:])[-1:].isspace()
            found = [vocabulary.continuation(name, text) for text in (answer, " " + answer)[: 1 + may_lack_space]]
        vocabulary.check_ids(name, found[0].ids, "L")
        room = vocabulary.context_length - len(prompt) + 1  # the last token is never fed back
        if not (fitting := [tokens for tokens in found if 0 < len(tokens.ids) <= room]):
            raise vocabulary.too_long("the prompt with its answer", f"{len(prompt) + len(found[0].ids)} tokens")
        return fitting

    @property
    def silent_ids(self) -> list[int]:
        """The tokens that a model writes but that are no part of its reply."""
        return []

    def _as_reply(self, name: str, answer: str, prompt: ModelInput) -> Tokens | None:
        """`answer` as the chat template spells the assistant's turn, if that goes on from the prompt's tokens."""
        if prompt.messages is None or self.chat_template is None or prompt.messages[-1]["role"] == "assistant":
            return None
        given = {key: value for key, value in (prompt.template_args or {}).items() if key not in _AS_IT_STANDS}
        with suppress(PromptError, CheckpointError):  # a template may refuse to continue a message
            before = self.chat_template.render(prompt.messages, prompt.template_args)
            whole = self.chat_template.render([*prompt.messages, {"role": "assistant", "content": answer}], given)
            tokenizer = self.vocabulary.tokenizer_for(name)
            start, (ids, texts, *_) = (
                tokenizer.encode(before, add_special_tokens=False),
                tokenizer.tokenize(whole, add_special_tokens=False),
            )
            if ids[: len(start)] == start and "".join(texts[len(start) :]).lstrip() == answer.lstrip():
                return Tokens(ids[len(start) :], texts[len(start) :])
        return None

    def _pair(self, first: object, second: object) -> Tokens:
        if not isinstance(first, str) or not isinstance(second, str):
            kinds = f"{type(first).__name__} and {type(second).__name__}"
            raise PromptError(f"the prompt and pair must be texts, got {kinds}; give a pair's token ids as one prompt")
        return self._pairs.tokenize("the prompt with its pair", first, second)


def as_messages(prompt: Any, chat: bool) -> Messages | None:
    """The conversation that a prompt is, or that `chat` makes of a text."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return prompt
    return [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else None
