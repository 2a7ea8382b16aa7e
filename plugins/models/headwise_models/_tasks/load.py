"""From a hub name or a folder to a model."""

import warnings
from typing import Any, TypeAlias, TypeVar, overload

from headwise import Backend, ConfigError, FormatError, get_backend
from headwise.checks import float_dtype, one_of
from headwise.services import Device, PathLike, collect
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.filling import fill
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError
from headwise_models._family import Family
from headwise_models._tasks.image_classifier import ImageClassifier
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.text_classifier import TextClassifier

_M = TypeVar("_M")
AnyModel: TypeAlias = LanguageModel | TextClassifier | ImageClassifier
_TASKS: dict[str, type[AnyModel]] = {
    "language model": LanguageModel,
    "text classifier": TextClassifier,
    "image classifier": ImageClassifier,
}


@overload
def load(model: PathLike, *, device: Device = ..., dtype: str = ..., revision: str | None = ...) -> AnyModel: ...
@overload
def load(
    model: PathLike, *, device: Device = ..., dtype: str = ..., revision: str | None = ..., expect: type[_M]
) -> _M: ...
def load(
    model: PathLike,
    *,
    device: Device = None,
    dtype: str = "float32",
    revision: str | None = None,
    expect: type[Any] = object,
) -> Any:
    """Load a safetensors checkpoint with its tokenizer, from a folder or the Hugging Face hub.

    A hub model that is in the local cache is taken from there without asking the network. `revision` picks a branch,
    tag or commit. `expect` is the class that the model must be, such as `LanguageModel`, and so its static type.
    """
    backend = get_backend(device)
    dtype = float_dtype(dtype, backend)
    source = Source(model, revision)
    checkpoint = Checkpoint(source)
    try:
        loaded = _build(_family(checkpoint), checkpoint, backend, dtype)
    except (ConfigError, FormatError) as error:
        note = f" ({_cache_only(source)})" if source.hub_fault else ""
        raise CheckpointError(f"cannot load {source.name}: {error}{note}") from error
    if not isinstance(loaded, expect):
        raise CheckpointError(f"{source.name} is a {type(loaded).__name__}, and a {expect.__name__} was expected")
    if source.hub_fault:
        from huggingface_hub import constants

        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"{source.name}: {_cache_only(source)}", stacklevel=2)
    return loaded


def _build(family: Family, checkpoint: Checkpoint, backend: Backend, dtype: str) -> Any:
    if family.build is None:
        return family.load and family.load(checkpoint, backend, dtype)
    checkpoint._config._refuse_quantised()  # before building thousands of experts
    plan = family.build(checkpoint._config)
    task = _TASKS[one_of("the plan's task", plan.task, _TASKS)]
    checkpoint._config._check_all_read()
    unused = plan.unused if isinstance(plan.unused, str) else plan.unused(checkpoint)
    fill(checkpoint, plan.network, plan.tensors, plan.prefixes, unused, backend, dtype)
    return task(checkpoint, plan)


def _cache_only(source: Source) -> str:
    return f"only the files in the cache were read, since asking the hub for others failed: {source.hub_fault}"


def _family(checkpoint: Checkpoint) -> Family:
    families: list[Family]
    families, problems = collect("headwise_model_families", Family)
    model_type, named = checkpoint.config.get("model_type"), checkpoint.config.get("architectures") or []
    named = named if isinstance(named, list) else [named]
    for family in families:
        if family.model_type == model_type and all(name in family.architectures for name in named):
            return family
    supported = ", ".join(f"{family.model_type} ({family.architectures[0]})" for family in families)
    found = f"{model_type!r} ({', '.join(map(str, named))})" if named else repr(model_type)
    fault = f"may belong to a plugin that is broken ({'; '.join(problems)})" if problems else "is not supported"
    raise CheckpointError(f"the architecture {found} {fault}; the supported ones are {supported}")
