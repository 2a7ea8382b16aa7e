"""From what a user gives `load` to a checkpoint."""

import os
from typing import Any

from headwise import ConfigError, FormatError
from headwise_models._checkpoints.adapter import Adapted
from headwise_models._checkpoints.adapter_settings import AdapterSettings
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.live import Saved, live_adapter, live_checkpoint
from headwise_models._checkpoints.source import ADAPTER_CONFIG, Source
from headwise_models._checkpoints.tensor_file import TensorFile
from headwise_models._errors import CheckpointError, ModelNotFoundError

_READER_MARKS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "preprocessor_config.json")
_LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")


def open_checkpoint(model: Any, revision: str | None, base: Any, tokenizer: Any) -> Checkpoint:
    """The arguments are those of `load`."""
    if _is_name(model):
        source = Source(model, revision, ("config.json", ADAPTER_CONFIG))
        if (source.folder / ADAPTER_CONFIG).is_file():
            try:
                checkpoint, base = _adapter(source, base), None
            except (ConfigError, FormatError) as error:
                raise CheckpointError(f"cannot load {source.name}: {error}") from error
        else:
            checkpoint = Checkpoint(source)
    elif revision is not None:
        raise ConfigError("revision goes with a hub name, and not with a model in memory")
    elif type(model).__module__.startswith("sentence_transformers."):  # its pooling is only in its files
        checkpoint = Checkpoint(Saved(f"{type(model).__name__} (in memory)", model))
    else:
        checkpoint = live_checkpoint(model)
        if (adapter := live_adapter(model)) is not None:
            values, tensors = adapter
            checkpoint = Adapted(checkpoint, AdapterSettings(values | {"auto_mapping": None}), tensors, tensors.names)
    if base is not None:
        raise ConfigError(
            f"base goes with the files of an adapter, and {checkpoint.source.name} has no {ADAPTER_CONFIG}"
        )
    if _is_name(tokenizer):
        checkpoint.source.reader = Source(tokenizer, None, _READER_MARKS)
    elif hasattr(tokenizer, "save_pretrained"):
        checkpoint.source.reader = Saved(type(tokenizer).__name__, tokenizer)
    elif tokenizer is not None:
        raise ConfigError(
            f"tokenizer must be a hub name, a folder or a transformers tokenizer, got a {type(tokenizer).__name__}"
        )
    return checkpoint


def _adapter(source: Source, base: Any) -> Checkpoint:
    settings = AdapterSettings(source.json(ADAPTER_CONFIG) or {})
    if (path := source.file("adapter_model.safetensors")) is None:
        if source.has_file("adapter_model.bin"):
            raise CheckpointError(
                "its weights are only in a pickle (adapter_model.bin), which can run code and is never opened; "
                "convert it to safetensors"
            )
        raise CheckpointError("it has no adapter_model.safetensors")
    tensors, under = TensorFile(path), _base(source, settings, base)
    if own := source.json("config.json"):
        under.update_config(**{key: own[key] for key in _LABEL_KEYS if key in own})
    checkpoint = Adapted(under, settings, tensors, tensors.names)
    if any(source.file(name) for name in _READER_MARKS):  # training may have added tokens, or a chat template
        checkpoint.source.reader = source
    checkpoint.name, checkpoint.sources = source.name, [source, under.source]
    return checkpoint


def _base(adapter: Source, settings: AdapterSettings, given: Any) -> Checkpoint:
    if given is not None and not _is_name(given):
        checkpoint = live_checkpoint(given)
        if live_adapter(given) is not None:
            raise CheckpointError("its base has an adapter already; give what merge_and_unload() or unload() returns")
        return checkpoint
    if given is not None:
        return Checkpoint(Source(given))
    if any(adapter.folder.glob("model.safetensors*")):  # the base lies beside it
        return Checkpoint(Source(adapter.folder))
    named, revision = settings.values.get("base_model_name_or_path"), settings.values.get("revision")
    if not named or not isinstance(named, str):
        raise CheckpointError("it is only an adapter, and does not name its base; give that as base= or --base")
    try:
        return Checkpoint(Source(named, None if revision is None else str(revision)))
    except ModelNotFoundError as error:
        raise ModelNotFoundError(
            f"the base of {adapter.name} is missing, so give it as base= or --base: {error}"
        ) from error


def _is_name(given: object) -> bool:
    return isinstance(given, str | os.PathLike)
