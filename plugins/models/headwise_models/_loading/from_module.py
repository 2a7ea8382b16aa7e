"""Makes a model of a headwise module, with no checkpoint."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from headwise import ConfigError, Module, Parameter, Sequential, ShapeError, Softmax, asarray, inference, to_numpy
from headwise._internal.checks import whole_number
from headwise_models._checkpoints.generation_settings import GenerationSettings
from headwise_models._engines.native import NativeEngine
from headwise_models._engines.output_layers import OutputLayer
from headwise_models._family import Plan
from headwise_models._heads.base import Head
from headwise_models._heads.logits import LabelHead, LastTagHead, NextTokenHead
from headwise_models._models.encoders import TextClassifier, VectorClassifier
from headwise_models._models.language import LanguageModel
from headwise_models._networks.from_module import ModuleNetwork, is_causal
from headwise_models._pipeline import Pipeline
from headwise_models._processors.base import Processor
from headwise_models._processors.listed import ListedProcessor, ListedVocabulary, VectorProcessor, listed_texts
from headwise_models._processors.text import TextProcessor
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.tokenizer import Tokenizer

_TRIAL_LENGTHS = (4, *range(2, 257))
_CLASSES: dict[str, Any] = {
    "language model": LanguageModel,
    "text classifier": TextClassifier,
    "vector classifier": VectorClassifier,
}


def from_module(
    module: Module,
    embedding: Any = None,
    *,
    tokens: Sequence[str] | Tokenizer | None = None,
    labels: Sequence[str] | None = None,
    width: int | None = None,
    context_length: int = 1 << 20,
    name: str | None = None,
) -> LanguageModel | TextClassifier | VectorClassifier:
    """A model, as `load` gives, of a copy of `module` out of training.

    It is a language model if `module` is causal, has a logit for each row of `embedding`, and no `labels` are given.
    Otherwise it is a classifier. If each token has its own logits, `explain` takes the last token's, or those `at` one.

    Args:
        module: maps (N, L, width) to logits, (N, L, outputs) or (N, outputs).
        embedding: a table (vocabulary, width). Without one, a prompt is an array (L, width).
        tokens: the text of each row of the table, or a `Tokenizer`. A prompt may then be a text.
        labels: the name of each output.
        width: of the vectors, if the module's first layer does not say.
    """
    _check(module)
    module, context_length = deepcopy(module), whole_number("context_length", context_length)
    module.set_training(False)
    table = None if embedding is None else _table(embedding)
    width = _input_width(module, width) if table is None else table.shape[1]
    trial, outputs, by_token = _trial(module, width, context_length)
    length = trial.shape[1]
    network, generation, task = ModuleNetwork(module, trial), None, "text classifier"
    processor: Processor
    head: Head
    if table is None:
        if tokens is not None:
            raise ConfigError("tokens goes with an embedding; name the rows of one prompt by explain(x, tokens=...)")
        processor, task = VectorProcessor(width, context_length, length), "vector classifier"
    else:
        network.embedding, processor = (
            Parameter(asarray(table, device=module.backend, dtype=module.dtype)),
            _processor(tokens, len(table), context_length, length),
        )
        vocabulary, names_tokens = processor.vocabulary, labels is None and outputs == len(table)
        if names_tokens and length > 1 and is_causal(module, trial):
            task, head = "language model", NextTokenHead(vocabulary)
            generation = GenerationSettings(None, {}, len(table), vocabulary.tokenizer is not None)
        elif names_tokens:
            labels = [vocabulary.texts([index])[0] or f"<{index}>" for index in range(outputs)]
    if generation is None:
        named = [f"LABEL_{i}" for i in range(outputs)] if labels is None else listed_texts("labels", labels, outputs)
        head = (LastTagHead if by_token else LabelHead)(named)
    engine = NativeEngine(
        Plan(network, task, {}, context_length=context_length), OutputLayer(module.backend), None, generation
    )
    engine.takes_padding = table is None  # vectors of one length are batched by their shape
    model: LanguageModel | TextClassifier | VectorClassifier = _CLASSES[task](
        Pipeline(
            name=type(module).__name__ if name is None else str(name),
            task=task,
            config={},
            processor=processor,
            engine=engine,
            head=head,
            digests=partial(
                _digests, network, repr((module, None if isinstance(tokens, Tokenizer) else tokens, labels))
            ),
        )
    )
    return model


def _check(module: Any) -> None:
    if not isinstance(module, Module):
        raise ConfigError(f"from_module takes a headwise module, got a {type(module).__name__}; see load for torch's")
    if any(getattr(part, "use_cache", False) for _, part in module.named_modules()):
        raise ConfigError("a layer with use_cache=True would remember every prompt; build it without")
    if isinstance(module[-1] if isinstance(module, Sequential) else module, Softmax):
        raise ConfigError("the module must give logits; leave out its last Softmax")


def _table(embedding: Any) -> Any:
    given = embedding.data if isinstance(embedding, Parameter) else embedding
    table = np.array(given if isinstance(given, str) else to_numpy(given))
    if table.dtype.kind not in "iuf" or table.ndim != 2 or not table.size or not np.isfinite(table).all():
        raise ConfigError(
            f"embedding must be finite numbers (vocabulary, width), got {table.dtype} of shape {table.shape}"
        )
    return table


def _input_width(module: Module, given: int | None) -> int:
    stated = (getattr(m, key, None) for _, m in module.named_modules() for key in ("d_model", "in_features", "width"))
    if given is None and (given := next(filter(None, stated), None)) is None:
        raise ConfigError("no layer of the module says how wide its input is; give width=")
    return whole_number("width", given)


def _trial(module: Module, width: int, context_length: int) -> tuple[Any, int, bool]:
    """An input of a length that the module takes, how many outputs it gives, and whether each token has its own."""
    errors, longest = [], [context_length] if context_length <= 4096 else []
    for length in (*(each for each in _TRIAL_LENGTHS if each < context_length), *longest):
        x = asarray(np.random.default_rng(0).normal(size=(1, length, width)), device=module.backend, dtype=module.dtype)
        try:
            with inference():
                shape = tuple(module(x).shape)
        except ShapeError as error:  # windows, for one, take only some lengths
            errors.append(error)
            continue
        if shape[:-1] not in ((1, length), (1,)):
            raise ShapeError(
                f"the module must give (N, L, outputs) or (N, outputs), and made {shape} of {tuple(x.shape)}"
            )
        return x, shape[-1], len(shape) == 3
    raise ShapeError(f"the module does not take vectors that are {width} wide: {errors[0]}")


def _processor(tokens: Sequence[str] | Tokenizer | None, size: int, context_length: int, length: int) -> TextProcessor:
    if tokens is None or isinstance(tokens, Tokenizer):
        return TextProcessor(Vocabulary(size, context_length, tokens), example_ids=[0] * length)
    vocabulary = ListedVocabulary.of(listed_texts("tokens", tokens, size), context_length)
    return ListedProcessor(vocabulary, example_ids=[0] * length)


def _digests(network: Module, settings: str, chats: bool, generates: bool) -> dict[str, str]:
    digest = hashlib.sha256(settings.encode(errors="replace"))
    for weight in network.state_dict().values():
        digest.update(weight.tobytes())
    return {"checkpoint": digest.hexdigest()[:32]}
