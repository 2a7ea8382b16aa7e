"""From what a user gives `load` to a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headwise import ConfigError, FormatError
from headwise_models._checkpoints.adapter import Adapted
from headwise_models._checkpoints.adapter_settings import AdapterSettings
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.live import LiveCheckpoint, Saved, live_adapter
from headwise_models._checkpoints.source import ADAPTER_CONFIG, Source
from headwise_models._checkpoints.tensor_file import open_tensors
from headwise_models._errors import CheckpointError, ModelNotFoundError, UnsupportedModelError

_PROCESSOR_MARKS = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
_LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")
_MARKS = ("config.json", ADAPTER_CONFIG)


@contextmanager
def loading(name: str, in_memory: bool = False) -> Iterator[None]:
    """Puts the model's name into an error about it. A model `in_memory` is never damaged: it runs."""
    try:
        yield
    except (ConfigError, FormatError) as error:
        is_sound = in_memory or isinstance(error, UnsupportedModelError | NotImplementedError)
        raise (UnsupportedModelError if is_sound else CheckpointError)(f"cannot load {name}: {error}") from error


def open_checkpoint(model: Any, revision: str | None, base: Any, tokenizer: Any) -> Checkpoint:
    """The arguments are those of `load`."""
    if is_name(model):
        source = Source(model, revision, _MARKS)
        if source.file(ADAPTER_CONFIG) is None:
            checkpoint = Checkpoint(source)
        else:
            with loading(source.name):
                checkpoint, base = _adapter(source, base), None
    elif revision is not None:
        raise ConfigError("revision goes with a hub name, and not with a model in memory")
    elif is_sentence_transformer(model):  # its pooling is only in its files
        source = Saved(f"{type(model).__name__} (in memory)", model)
        checkpoint = Checkpoint(source) if source.file(ADAPTER_CONFIG) is None else _adapter(source, None)
    else:
        checkpoint = LiveCheckpoint(model)
        if (adapter := live_adapter(model)) is not None:
            values, tensors = adapter
            checkpoint = Adapted(checkpoint, AdapterSettings(values | {"auto_mapping": None}), tensors, tensors.names)
    if base is not None:
        raise ConfigError(f"base goes with the files of an adapter, and {checkpoint.name} has no {ADAPTER_CONFIG}")
    if is_name(tokenizer):
        checkpoint.source.processor = Source(tokenizer, None, _PROCESSOR_MARKS)
    elif hasattr(tokenizer, "save_pretrained"):
        checkpoint.source.processor = Saved(type(tokenizer).__name__, tokenizer)
    elif tokenizer is not None:
        raise ConfigError(
            f"tokenizer must be a hub name, a folder or a transformers tokenizer, got a {type(tokenizer).__name__}"
        )
    return checkpoint


def _adapter(source: Source, base: Any) -> Checkpoint:
    settings = AdapterSettings(source.json(ADAPTER_CONFIG) or {})
    tensors, under = open_tensors(source, "adapter_model.safetensors"), _base(source, settings, base)
    if own := source.json("config.json"):
        under.update_config(**{key: own[key] for key in _LABEL_KEYS if key in own})
    checkpoint = Adapted(under, settings, tensors, tensors.names)
    if any(map(source.file, _PROCESSOR_MARKS)):  # training may have added tokens, or a chat template
        checkpoint.source.processor = source
    checkpoint.name, checkpoint.sources = source.name, [source, under.source]
    return checkpoint


def _base(adapter: Source, settings: AdapterSettings, given: Any) -> Checkpoint:
    """Weights that lie beside an adapter may have it merged in, so they count only if they are named, as in PEFT."""
    if given is not None and not is_name(given):
        checkpoint = LiveCheckpoint(given)
        if live_adapter(given) is not None:
            raise UnsupportedModelError("its base has an adapter already; give what merge_and_unload() returns")
        return checkpoint
    source = Source(given) if given is not None else _named_base(adapter, settings)
    if source.file(ADAPTER_CONFIG) is not None and not source.folder.samefile(adapter.folder):
        raise UnsupportedModelError(f"its base {source.name} has an adapter too, and only one is implemented")
    return Checkpoint(source)


def _named_base(adapter: Source, settings: AdapterSettings) -> Source:
    named, revision = settings.values.get("base_model_name_or_path"), settings.values.get("revision")
    advice = "give it as base= or --base"
    if adapter.file("config.json") is not None:
        advice += (
            f". Weights that lie beside the adapter may be its base, which is then {adapter.name} itself, or may have "
            f"it merged in, and then load once {ADAPTER_CONFIG} is taken away"
        )
    if not named or not isinstance(named, str):
        raise CheckpointError(f"it is an adapter that does not name its base, so {advice}")
    try:
        return Source(named, None if revision is None else str(revision))
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"the base of {adapter.name} is missing ({error}), so {advice}") from error


def is_name(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def is_sentence_transformer(model: object) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)
