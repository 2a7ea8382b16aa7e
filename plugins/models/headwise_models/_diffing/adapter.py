"""Tells `headwise.diff` how to read a model's logits, so that it can report the outcome."""

import os
from typing import Any, NamedTuple

from headwise import Module
from headwise.backend import Array
from headwise.plugins import DiffModel
from headwise_models._diffing import subject as subjects
from headwise_models._networks.decoder import Decoder
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.load import load_unchecked
from headwise_models._tasks.masked_model import MaskedLanguageModel
from headwise_models._tasks.model import Classifier, Model, TextModel
from headwise_models._tasks.reader import PlaceReader
from headwise_models._text.tokenizer import Tokens


class Call(NamedTuple):
    """One model on one input. `given` is the caller's, and `module` on `x` is what the diff runs."""

    given: Any
    model: Model
    tokens: Tokens | None
    module: Module
    x: Array


def is_transformers_model(thing: object) -> bool:
    """With or without PEFT's wrapper. Neither library is imported."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(thing).__mro__}
    return bool(kinds & {("transformers", "PreTrainedModel"), ("peft", "PeftModel")})


def adapt(subject: Any, given: Any) -> tuple[Module, Array] | tuple[Module, Array, DiffModel] | None:
    """A model that is not loaded yet is loaded on the host in float32. The diff copies it to each side."""
    named = isinstance(subject, str | os.PathLike) or is_transformers_model(subject)
    model = load_unchecked(subject, "reference") if named else subject
    pair = subjects.adapt(model, given)
    if pair is None or not isinstance(model, LanguageModel | MaskedLanguageModel | Classifier):
        return pair
    tokens = model._vocabulary.prompt(given) if isinstance(model, TextModel) else None
    call = Call(given, model, tokens, *pair)
    is_causal = isinstance(model._network, Decoder) and isinstance(model, LanguageModel)
    texts = tokens.texts if tokens is not None and (is_causal or isinstance(model, PlaceReader)) else ()
    if isinstance(model, Classifier):
        independent = model._readout._independent
        return *pair, DiffModel(tokens=texts, name_of=model.labels.__getitem__, independent=independent, source=call)
    assert tokens is not None
    return *pair, DiffModel(
        options={"every": True} if is_causal else {},
        tokens=texts,
        noun="token",
        name_of=lambda index: model._name_of(index, tokens),
        source=call,
    )
