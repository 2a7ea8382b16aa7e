"""Lets `headwise.diff` run a model."""

import os
from typing import Any

import numpy as np

from headwise import Cache, Module
from headwise._ops.layout import last_tokens
from headwise._tape import Tape, Value
from headwise.backend import Array
from headwise_models._decoder import Decoder
from headwise_models._encoder import Encoder
from headwise_models._errors import PromptError
from headwise_models._image_classifier import ImageClassifier
from headwise_models._language_model import LanguageModel
from headwise_models._load import load
from headwise_models._prompts import type_option
from headwise_models._text_classifier import TextClassifier


class _Labels(Module):
    """From embeddings or patches to a classifier's logits."""

    def __init__(self, network: Encoder, **options: Any) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network, self._options = network, options

    def _wire(self, tape: Tape, x: Value) -> Value:
        return tape.run("head", self.network.head, tape.run("", self.network, x, **self._options))


class _NextToken(Module):
    """From a prompt's embeddings to the logits of the token after it."""

    def __init__(self, network: Decoder) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network = network

    def new_cache(self) -> list[Cache]:
        return self.network.new_caches()

    def _wire(self, tape: Tape, x: Value, *, cache: list[Cache] | None = None) -> Value:
        hidden = tape.run("", self.network, x, caches=cache)
        return tape.run("head", self.network.head, last_tokens(tape, hidden, 1))


def adapt(subject: object, given: Any) -> tuple[Module, Array] | None:
    """A model that is given by name is loaded on the host in float32. The diff copies it to each side."""
    model = load(subject, device="reference") if isinstance(subject, str | os.PathLike) else subject
    if isinstance(model, ImageClassifier):
        if isinstance(given, str) and not os.path.exists(given):
            raise PromptError(f"{model.name} takes an image, and no file has the name {given[:200]!r}")
        return _Labels(model._network), model._patching.cut(model._network.backend, model.preprocess(given))
    if not isinstance(model, LanguageModel | TextClassifier):
        return None
    if isinstance(given, os.PathLike):
        raise PromptError(f"{model.name} takes text, not an image")
    tokens = model._vocabulary.prompt(given)
    x = model._network.embed(np.array([tokens.ids]))
    if isinstance(model, LanguageModel):
        return _NextToken(model._network), x
    return _Labels(model._network, **type_option([tokens])), x
