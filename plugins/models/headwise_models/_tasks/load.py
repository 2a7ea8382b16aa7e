"""From a hub name, a folder or an object in memory to a model."""

import warnings
from typing import Any, TypeAlias, TypeVar, overload

from headwise import Backend, get_backend
from headwise.checks import float_dtype
from headwise.services import Device
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.filling import fill
from headwise_models._checkpoints.opening import is_name, loading, open_checkpoint
from headwise_models._errors import CheckpointError
from headwise_models._family import Plan
from headwise_models._tasks.embedder import SentenceEmbedder
from headwise_models._tasks.encoder_decoder import EncoderDecoderModel
from headwise_models._tasks.image_classifier import ImageClassifier
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.live_check import check_agrees, refuse_custom_code
from headwise_models._tasks.masked_model import MaskedLanguageModel
from headwise_models._tasks.model import TextModel
from headwise_models._tasks.plans import make_plan
from headwise_models._tasks.question_answerer import QuestionAnswerer
from headwise_models._tasks.text_classifier import TextClassifier
from headwise_models._tasks.token_classifier import TokenClassifier

_M = TypeVar("_M")
AnyModel: TypeAlias = (
    LanguageModel
    | TextClassifier
    | TokenClassifier
    | MaskedLanguageModel
    | QuestionAnswerer
    | SentenceEmbedder
    | ImageClassifier
)
_TASKS: dict[str, type[AnyModel]] = {
    "language model": LanguageModel,
    "encoder-decoder": EncoderDecoderModel,
    "text classifier": TextClassifier,
    "token classifier": TokenClassifier,
    "masked language model": MaskedLanguageModel,
    "question answerer": QuestionAnswerer,
    "sentence embedder": SentenceEmbedder,
    "image classifier": ImageClassifier,
}


@overload
def load(
    model: object,
    *,
    device: Device = ...,
    dtype: str = ...,
    revision: str | None = ...,
    tokenizer: object = ...,
    base: object = ...,
) -> AnyModel: ...
@overload
def load(
    model: object,
    *,
    device: Device = ...,
    dtype: str = ...,
    revision: str | None = ...,
    tokenizer: object = ...,
    base: object = ...,
    expect: type[_M],
) -> _M: ...
def load(
    model: object,
    *,
    device: Device = None,
    dtype: str = "float32",
    revision: str | None = None,
    tokenizer: object = None,
    base: object = None,
    expect: type[Any] = object,
) -> Any:
    """Load a model with its tokenizer. What it can do follows from its architecture.

    Args:
        model: a hub name or a folder, with a safetensors checkpoint or a LoRA adapter; or a transformers model, whose
            weights are copied. A hub name is looked up each time; the local cache serves if the hub cannot be reached.
        revision: a branch, tag or commit on the hub.
        tokenizer: in place of the model's own: a hub name, a folder, or a transformers tokenizer or image processor.
        base: what an adapter is merged into, in place of the base that it names. It is given as `model` is.
        expect: the class that the model must be, such as `LanguageModel`, and so its static type. Where a
            checkpoint can be read both as an embedder and as something else, it also chooses.
    """
    backend = get_backend(device)
    dtype = float_dtype(dtype, backend)
    checkpoint = open_checkpoint(model, revision, base, tokenizer)
    # To load an object is to check that it is no more than its weights and config, which 16 bits would blur.
    if base is not None and not is_name(base):
        load(base)
    if is_name(model):
        loaded, _ = _build(checkpoint, backend, dtype, expect)
    elif "16" in dtype:
        load(model, tokenizer=tokenizer, expect=expect)
        loaded, _ = _build(checkpoint, backend, dtype, expect)
    else:
        with loading(checkpoint.name):
            refuse_custom_code(model)
        loaded, plan = _build(checkpoint, backend, dtype, expect, in_memory=True)
        with loading(checkpoint.name):
            check_agrees(loaded, plan, model)
    if not isinstance(loaded, expect):
        raise CheckpointError(f"{checkpoint.name} is a {type(loaded).__name__}, and a {expect.__name__} was expected")
    if tokenizer is not None and isinstance(loaded, TextModel):
        _check_tokenizer(loaded)
    return loaded


def load_unchecked(model: object, device: Device) -> Any:
    """An object's weights and config, whatever else has been done to it. That is what the diff looks for."""
    return _build(open_checkpoint(model, None, None, None), get_backend(device), "float32", object)[0]


def _build(
    checkpoint: Checkpoint, backend: Backend, dtype: str, expect: type[Any], in_memory: bool = False
) -> tuple[Any, Plan]:
    with loading(checkpoint.name, in_memory):
        plan = make_plan(checkpoint, [task for task, kind in _TASKS.items() if issubclass(kind, expect)])
        fill(checkpoint, plan.network, plan.tensors, plan.prefixes, str(plan.unused), backend, dtype)
    with loading(checkpoint.name):
        return _TASKS[plan.task](checkpoint, plan), plan


def _check_tokenizer(model: TextModel) -> None:
    """Embeddings are often padded a little, and tokenizers get a few tokens added."""
    if model.tokenizer and abs((size := model.tokenizer.vocab_size) / model.vocab_size - 1) > 0.05:
        sizes = f"the tokenizer has {size:,} tokens and {model.name} has {model.vocab_size:,}"
        warnings.warn(f"{sizes}, so it may be that of another model", stacklevel=3)
