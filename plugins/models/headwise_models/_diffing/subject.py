"""Lets `headwise.diff` run a model."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headwise import Cache, Module
from headwise.backend import Array
from headwise.ops import Tape, Value
from headwise_models._errors import PromptError
from headwise_models._networks.blocks import last_tokens
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.network import Network
from headwise_models._tasks.image_classifier import ImageClassifier
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.load import load
from headwise_models._tasks.model import TextModel


class _Labels(Module):
    """From embeddings or patches to an encoder's logits, or to an embedder's vector."""

    def __init__(self, network: Network, **options: Any) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network, self._options = network, options

    def wire(self, tape: Tape, x: Value) -> Value:
        hidden, head = tape.run("", self.network, x, **self._options), getattr(self.network, "head", None)
        return hidden if head is None else tape.run("head", head, hidden)


class _NextToken(Module):
    """From a prompt's embeddings to the logits of the token after it; or, with `every`, after each of its tokens."""

    def __init__(self, network: Decoder) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network = network

    @property
    def new_cache(self) -> Callable[[], list[Cache] | None]:
        if self.network.new_caches() is None:
            raise AttributeError("a layer of this network keeps no cache")
        return self.network.new_caches

    def wire(self, tape: Tape, x: Value, *, cache: list[Cache] | None = None, every: bool = False) -> Value:
        hidden = tape.run("", self.network, x, caches=cache)
        return tape.run("head", self.network.head, last_tokens(tape, hidden, None if every else 1))


class _FirstToken(Module):
    """From a source's embeddings to the logits of the token after the decoder's `opening`."""

    def __init__(self, network: Network, opening: Sequence[int]) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network, self._opening = network, np.array([opening])

    def wire(self, tape: Tape, x: Value) -> Value:
        hidden = tape.run("", self.network, x, Value(self.network.embed(self._opening)))
        return tape.run("head", self.network.head, last_tokens(tape, hidden, 1))


def adapt(subject: object, given: Any) -> tuple[Module, Array] | None:
    """A model that is given by name is loaded on the host in float32. The diff copies it to each side."""
    model = load(subject, device="reference") if isinstance(subject, str | os.PathLike) else subject
    if isinstance(model, ImageClassifier):
        if isinstance(given, str) and not os.path.exists(given):
            raise PromptError(f"{model.name} takes an image, and no file has the name {given[:200]!r}")
        return _Labels(model._network), model._patching.cut(model._network.backend, model.preprocess(given))
    if not isinstance(model, TextModel):
        return None
    if isinstance(given, os.PathLike):
        raise PromptError(f"{model.name} takes text, not an image")
    (x, *_), options = model._feed([model._vocabulary.prompt(given)])
    if isinstance(model._network, Decoder):
        return _NextToken(model._network), x
    if isinstance(model, LanguageModel):
        return _FirstToken(model._network, model._vocabulary.opening), x
    return _Labels(model._network, **{**options, "padding_mask": None}), x
