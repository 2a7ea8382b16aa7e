"""From a hub name, a folder or an object in memory to a model, on the first engine that can run it."""

import warnings
from typing import Any, TypeVar, overload

from headwise import BackendUnavailableError, ConfigError
from headwise._internal.services import Device, collect, install_command
from headwise_models._engines.plugin import EngineInfo, LoadRequest
from headwise_models._errors import CheckpointError, UnsupportedModelError
from headwise_models._loading.native import load_native
from headwise_models._models.base import TextModel
from headwise_models._models.by_task import CLASSES, AnyModel, model_for
from headwise_models._pipeline import Pipeline

_M = TypeVar("_M")


@overload
def load(model: object, *, expect: type[_M], **options: Any) -> _M: ...
@overload
def load(model: object, **options: Any) -> AnyModel: ...
def load(
    model: object,
    *,
    device: Device = None,
    dtype: str | None = None,
    revision: str | None = None,
    tokenizer: object = None,
    base: object = None,
    engine: str | None = None,
    expect: type[Any] = object,
    **options: Any,
) -> Any:
    """Load a model with its tokenizer. What it can do follows from its architecture.

    Args:
        model: a hub name or a folder, with a safetensors checkpoint or an adapter; or a transformers model. A hub name
            is looked up each time; the local cache serves if the hub cannot be reached.
        dtype: by default float32. The transformers engine leaves an object in its own.
        revision: a branch, tag or commit on the hub.
        tokenizer: in place of the model's own: a hub name, a folder, or a transformers tokenizer or processor.
        base: what an adapter goes onto, in place of the base that it names. It is given as `model` is.
        engine: "native", which copies an object's weights; or a plugin's, such as "transformers". By default it is
            the native one if that can follow the model exactly, and else the first plugin's that can.
        expect: the class that the model must be, such as `LanguageModel`, and so its static type. Where a
            checkpoint can be read both as an embedder and as something else, it also chooses.
        options: the engine's own, such as `device_map` or `trust_remote_code`.
    """
    tasks = [task for task, kind in CLASSES.items() if issubclass(kind, expect)]
    given = {
        name: value
        for name, value in options.items()
        if value is not None and (name, value) != ("trust_remote_code", False)
    }
    request = LoadRequest(
        model=model,
        device=device,
        dtype=dtype,
        revision=revision,
        tokenizer=tokenizer,
        base=base,
        tasks=tasks,
        options=given,
    )
    loaded = model_for(_pipeline(request, engine))
    if not isinstance(loaded, expect):
        raise CheckpointError(f"{loaded.name} is a {type(loaded).__name__}, and a {expect.__name__} was expected")
    if tokenizer is not None and isinstance(loaded, TextModel):
        _check_tokenizer(loaded)
    return loaded


def _pipeline(request: LoadRequest, engine: str | None) -> Pipeline:
    reasons = []
    if engine in (None, "native"):
        try:
            return load_native(request)
        except UnsupportedModelError as error:
            if engine is not None:
                raise
            reasons.append(str(error))
    installed, problems = collect("headwise_model_engines", EngineInfo)
    for info in installed:
        if engine in (None, info.name):
            try:
                pipeline: Pipeline = info.load(request)
                return pipeline
            except UnsupportedModelError as error:
                if engine is not None:
                    raise
                reasons.append(f"Nor can the {info.name} engine run it: {error}")
    advice = "; ".join([*problems, f"install it with `{install_command('backends/torch', 'plugins/transformers')}`"])
    if engine == "transformers":
        raise BackendUnavailableError(f"the transformers engine is not installed; {advice}")
    if engine is not None:
        raise ConfigError(f"engine must be one of {['native', *(info.name for info in installed)]}, got {engine!r}")
    raise UnsupportedModelError(
        ". ".join(reasons if installed else [*reasons, f"The transformers engine may run it: {advice}"])
    )


def _check_tokenizer(model: TextModel) -> None:
    """Embeddings are often padded a little, and tokenizers get a few tokens added."""
    if model.tokenizer and abs((size := model.tokenizer.vocab_size) / model.vocab_size - 1) > 0.05:
        sizes = f"the tokenizer has {size:,} tokens and {model.name} has {model.vocab_size:,}"
        warnings.warn(f"{sizes}, so it may be that of another model", stacklevel=3)
