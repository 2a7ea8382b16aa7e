"""From a hub name, a folder or an object in memory to a model."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar, overload

from headwise import Backend, ConfigError, FormatError, get_backend
from headwise.checks import float_dtype, one_of
from headwise.services import Device, collect
from headwise_models._checkpoints.adapter import Adapted
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.filling import fill
from headwise_models._checkpoints.opening import open_checkpoint
from headwise_models._checkpoints.source import Source
from headwise_models._checkpoints.table import places, transposed_modules
from headwise_models._errors import CheckpointError, UnsupportedModelError
from headwise_models._family import Family, Plan
from headwise_models._networks.blocks import blank
from headwise_models._tasks.embedder import SentenceEmbedder
from headwise_models._tasks.encoder_decoder import EncoderDecoderModel
from headwise_models._tasks.image_classifier import ImageClassifier
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.masked_model import MaskedLanguageModel
from headwise_models._tasks.model import TextModel
from headwise_models._tasks.pooled_plans import classifier_plan, embedder_plan, is_bare, sentence_settings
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
            weights are copied. A hub model that is in the local cache is taken from there without asking the network.
        revision: a branch, tag or commit on the hub.
        tokenizer: in place of the model's own: a hub name, a folder, or a transformers tokenizer or image processor.
        base: what an adapter is merged into, in place of the base that it names. It is given as `model` is.
        expect: the class that the model must be, such as `LanguageModel`, and so its static type. Where a
            checkpoint can be read both as an embedder and as something else, it also chooses.
    """
    backend = get_backend(device)
    dtype = float_dtype(dtype, backend)
    checkpoint = open_checkpoint(model, revision, base, tokenizer)
    source, name = checkpoint.source, checkpoint.name
    try:
        loaded = _build(checkpoint, backend, dtype, expect)
    except (ConfigError, FormatError) as error:
        note = f" ({_cache_only(source)})" if source.hub_fault else ""
        kind = UnsupportedModelError if isinstance(error, UnsupportedModelError) else CheckpointError
        raise kind(f"cannot load {name}: {error}{note}") from error
    if not isinstance(loaded, expect):
        raise CheckpointError(f"{name} is a {type(loaded).__name__}, and a {expect.__name__} was expected")
    if tokenizer is not None and isinstance(loaded, TextModel):
        _check_tokenizer(loaded)
    if source.hub_fault:
        from huggingface_hub import constants

        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"{source.name}: {_cache_only(source)}", stacklevel=2)
    return loaded


def _check_tokenizer(model: TextModel) -> None:
    """Embeddings are often padded a little, and tokenizers get a few tokens added."""
    if model.tokenizer and abs((size := model.tokenizer.vocab_size) / model.vocab_size - 1) > 0.05:
        sizes = f"the tokenizer has {size:,} tokens and {model.name} has {model.vocab_size:,}"
        warnings.warn(f"{sizes}, so it may be that of another model", stacklevel=3)


def _build(checkpoint: Checkpoint, backend: Backend, dtype: str, expect: type[Any]) -> Any:
    families, problems = collect("headwise_model_families", Family)
    has_new_head = isinstance(checkpoint, Adapted) and _take_adapters_task(checkpoint, families)
    family = _family(checkpoint, families, problems)
    checkpoint.parsed_config.refuse_quantised()  # before building thousands of experts
    plan = _plan(checkpoint, family.build, family.architectures, expect)
    unused = str(plan.unused)
    if isinstance(checkpoint, Adapted) and has_new_head:  # the base's own head is left over
        unused = "|".join([unused, *(re.escape(n) for n in checkpoint.untouched if not re.search(r"\.\d+\.", n))])
    fill(checkpoint, plan.network, plan.tensors, plan.prefixes, unused, backend, dtype)
    return _TASKS[plan.task](checkpoint, plan)


def _plan(checkpoint: Checkpoint, build: Callable[[Config], Plan], known: Sequence[str], expect: type[Any]) -> Plan:
    """The family's own, or that of an embedder or a classifier on top of it."""
    architecture, wanted = "".join(_architectures(checkpoint)[:1]), expect is SentenceEmbedder
    bare = [name for name in known if is_bare(name)]
    may_embed = bare and issubclass(SentenceEmbedder, expect)
    settings = sentence_settings(checkpoint, architecture, wanted) if may_embed else None
    if embeds := settings is not None or (wanted and bool(bare)):
        checkpoint.update_config(architectures=bare[:1])
    plan = build(checkpoint.parsed_config)
    one_of("the plan's task", plan.task, _TASKS)
    checkpoint.parsed_config.check_all_read()
    plan = plan if isinstance(plan.unused, str) else replace(plan, unused=plan.unused(checkpoint))
    if isinstance(checkpoint, Adapted):
        _merge(checkpoint, plan)
    if embeds or plan.task == "sentence embedder":
        return embedder_plan(plan, checkpoint.name, settings)
    if plan.task == "language model" and architecture.endswith("ForSequenceClassification"):
        return classifier_plan(plan, checkpoint)
    return plan


def _take_adapters_task(checkpoint: Adapted, families: Sequence[Family]) -> bool:
    """An adapter may have been trained with another head than its base was saved with. Return whether it was."""
    endings, named = checkpoint.settings.architecture_endings, _architectures(checkpoint)
    if not endings or any(str(name).endswith(endings) for name in named):
        return False
    kin = (
        name
        for each in families
        if each.model_type == checkpoint.config.get("model_type")
        for name in each.architectures
    )
    checkpoint.update_config(architectures=[next((name for name in kin if name.endswith(endings)), f"...{endings[0]}")])
    return True


def _merge(checkpoint: Adapted, plan: Plan) -> None:
    network = plan.network
    if (table := getattr(network, "embedding", None)) is not None and network.head.weight is table:
        shape = table.data.shape
        if checkpoint.untie([places(plan.tensors, name, shape)[0].tensor for name in ("embedding", "head.weight")]):
            network.head.weight = blank(*shape)
    checkpoint.merge(transposed_modules(plan.tensors))


def _cache_only(source: Source) -> str:
    return f"only the files in the cache were read, since asking the hub for others failed: {source.hub_fault}"


def _architectures(checkpoint: Checkpoint) -> list[Any]:
    named = checkpoint.config.get("architectures") or []
    return named if isinstance(named, list) else [named]


def _family(checkpoint: Checkpoint, families: Sequence[Family], problems: Sequence[str]) -> Family:
    model_type, named = checkpoint.config.get("model_type"), _architectures(checkpoint)
    for family in families:
        if family.model_type == model_type and all(name in family.architectures for name in named):
            return family
    supported = ", ".join(f"{family.model_type} ({family.architectures[0]})" for family in families)
    found = f"{model_type!r} ({', '.join(map(str, named))})" if named else repr(model_type)
    fault = f"may belong to a plugin that is broken ({'; '.join(problems)})" if problems else "is not supported"
    raise UnsupportedModelError(f"the architecture {found} {fault}; the supported ones are {supported}")
