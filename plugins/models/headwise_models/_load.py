"""From a hub name or a folder to a model."""

import warnings
from typing import Any

from headwise import ConfigError, FormatError, get_backend
from headwise._checks import float_dtype
from headwise._devices import Device
from headwise._files import PathLike
from headwise._registry import registry
from headwise_models._checkpoint import Checkpoint, Family
from headwise_models._errors import CheckpointError
from headwise_models._source import Source


def load(model: PathLike, *, device: Device = None, dtype: str = "float32", revision: str | None = None) -> Any:
    """Load a safetensors checkpoint with its tokenizer, from a folder or the Hugging Face hub.

    A hub model that is in the local cache is taken from there without asking the network. `revision` picks a branch,
    tag or commit.
    """
    backend = get_backend(device)
    dtype = float_dtype(dtype, backend)
    source = Source(model, revision)
    checkpoint = Checkpoint(source)
    try:
        loaded = _family(checkpoint).load(checkpoint, backend, dtype)
    except (ConfigError, FormatError) as error:
        note = f" ({_cache_only(source)})" if source.hub_fault else ""
        raise CheckpointError(f"cannot load {source.name}: {error}{note}") from error
    if source.hub_fault:
        from huggingface_hub import constants

        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"{source.name}: {_cache_only(source)}", stacklevel=2)
    return loaded


def _cache_only(source: Source) -> str:
    return f"only the files in the cache were read, since asking the hub for others failed: {source.hub_fault}"


def _family(checkpoint: Checkpoint) -> Family:
    families: list[Family] = registry().collect("headwise_model_families", Family)
    model_type, named = checkpoint.config.get("model_type"), checkpoint.config.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    for family in families:
        if family.model_type == model_type and all(name in family.architectures for name in named):
            return family
    supported = ", ".join(f"{family.model_type} ({family.architectures[0]})" for family in families)
    found = f"{model_type!r} ({', '.join(map(str, named))})" if named else repr(model_type)
    raise CheckpointError(f"the architecture {found} is not supported; the supported ones are {supported}")
