"""A classifier of each token, such as a tagger of names."""

from typing import Any, NamedTuple

import numpy as np

from headwise_models._errors import PromptError
from headwise_models._explaining.edits import Edits
from headwise_models._tasks.model import Classifier
from headwise_models._tasks.reader import Choice, PlaceReader
from headwise_models._text.places import token_at
from headwise_models._text.prompts import Prompt
from headwise_models._text.tokenizer import Tokens
from headwise_models._text.words import joined, visible_span, word_starts


class Tag(NamedTuple):
    """A word's likeliest label, which is that of its first token. `at` is the index of that token."""

    word: str
    label: str
    probability: float
    at: int


class TokenClassifier(Classifier, PlaceReader):
    """What `load` returns for a token classifier. `explain` needs `at`, and a target is a label's name or index.

    Attributes:
        labels: the name of each logit.
    """

    _needed_choices = ("at",)

    def tag(self, prompt: Prompt, *, edit: Edits = ()) -> list[Tag]:
        """Each word of `prompt` with its label."""
        tokens = self._vocabulary.prompt(prompt)
        logits, starts = self.run(tokens, edit=edit).logits[0].astype(np.float64), word_starts(tokens.texts)
        return [
            Tag(
                word[slice(*visible_span(word))],
                self.labels[logits[at].argmax()],
                float(self._readout.probabilities(logits[at]).max()),
                at,
            )
            for word, at in zip(joined(tokens.texts, starts), starts, strict=True)
            if word.strip() and not (tokens.is_template and tokens.is_template[at])
        ]

    def _position(self, tokens: Tokens, at: Choice) -> int:
        if at is None:
            raise PromptError("a token classifier labels every word, so say which to explain with at (--at)")
        return token_at(tokens, at) - len(tokens.ids)

    def _id(self, name: str, choice: Any, tokens: Tokens) -> int | None:
        return self._label(name, choice)

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return self.labels[target_id]
