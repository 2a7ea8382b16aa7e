"""A masked language model, which fills in a word."""

from typing import Any

from headwise_models._errors import PromptError
from headwise_models._tasks.reader import Choice, PlaceReader
from headwise_models._text.places import choose_index, token_at
from headwise_models._text.tokenizer import Tokens


class MaskedLanguageModel(PlaceReader):
    """What `load` returns for one. `explain` reads the prompt's mask, or `at`. A target is one token, or its id."""

    @property
    def mask_token(self) -> str | None:
        """What to type for the missing word, such as "[MASK]" or "<mask>"."""
        return None if self.tokenizer is None else self.tokenizer.special_tokens_map.get("mask_token")

    def _position(self, tokens: Tokens, at: Choice) -> int:
        if at is not None:
            return token_at(tokens, at) - len(tokens.ids)
        named = None if self.tokenizer is None else self.tokenizer.special_token_id("mask_token")
        if (mask := self.config.get("mask_token_id") if named is None else named) is None:
            raise PromptError("this checkpoint does not say which token is its mask, so give the mask's index as at")
        found = [index for index, token in enumerate(tokens.ids) if token == mask]
        if not found:
            raise PromptError(f"the prompt has no mask; put {self.mask_token or f'the id {mask}'} in place of a word")
        if len(found) > 1:
            raise PromptError(f"the prompt has {len(found)} masks; {choose_index(found)}")
        return found[0] - len(tokens.ids)

    def _id(self, name: str, choice: Any, tokens: Tokens) -> int | None:
        if not isinstance(choice, str) or self.tokenizer is None:
            return None if choice is None else self._vocabulary.token(name, choice)
        ending = self.tokenizer.token_to_id(choice) if choice.startswith("##") else None  # of a word
        found = self._vocabulary.token(name, ending or choice)
        if (
            found == self.tokenizer.special_token_id("unk_token")
            and choice != self.tokenizer.special_tokens_map["unk_token"]
        ):
            raise PromptError(f"{name} {choice!r:.200} is not in the vocabulary")
        return found

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return f"<{target_id}>" if self.tokenizer is None else self.tokenizer.decode([target_id], clean_up=False)
