"""From what a user gives `load` to a pipeline: the task, and the processor and head that go with it."""

import json
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from headwise import ConfigError
from headwise_models import CheckpointError, Tokenizer, UnsupportedModelError
from headwise_models.engine import (
    IMAGE_DEFAULTS,
    Batch,
    ChatTemplate,
    LabelHead,
    LoadRequest,
    ModelInput,
    NextTokenHead,
    Pipeline,
    SimilarityHead,
    Vocabulary,
    text_parts,
)
from headwise_transformers._engine import TransformersEngine
from headwise_transformers._images import WholeImageProcessor
from headwise_transformers._media_prompts import MediaSourceProcessor, VisionLanguageProcessor
from headwise_transformers._opening import LOADING_OPTIONS, OPTIONS, Files, is_name, open_model, torch_device
from headwise_transformers._runner import Runner
from headwise_transformers._sentences import CrossEncoderProcessor, SentenceProcessor

# By how the name of a class ends.
_TASKS = {
    "ForSequenceClassification": "text classifier",
    "ForTokenClassification": "token classifier",
    "ForMaskedLM": "masked language model",
    "ForQuestionAnswering": "question answerer",
    "ForImageClassification": "image classifier",
    "ForImageClassificationWithTeacher": "image classifier",
}
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_NO_LIMIT = 1 << 20  # for a model whose positions have no end
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_pipeline(request: LoadRequest) -> Pipeline:
    allowed = (*OPTIONS, *(LOADING_OPTIONS if is_name(request.model) else ()))
    if unknown := [name for name in request.options if name not in allowed]:
        raise ConfigError(
            f"{unknown[0]} is not an option of load here; the transformers engine has {', '.join(allowed)}"
        )
    model, files = open_model(request) if is_name(request.model) else (request.model, [])
    runner = _runner(model, request.tasks)
    if not files:
        _check_left_alone(runner, request)
    name = files[0].name if files else f"{type(runner.body).__name__} (in memory)"
    theirs = _their_processor(runner, request, files)
    try:
        return _pipeline(name, runner, theirs)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot run {name}: {error}") from error


def _runner(model: Any, tasks: Collection[str]) -> Runner:
    bodies = (
        [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
        if isinstance(model, nn.Module)
        else []
    )
    is_sentences = isinstance(model, nn.Sequential) and hasattr(model, "preprocess")
    if not bodies or not (
        model is bodies[0] or is_sentences or hasattr(model, "peft_config") or hasattr(model, "_orig_mod")
    ):
        raise UnsupportedModelError(
            f"a {type(model).__name__} is no model of transformers, PEFT or sentence-transformers. "
            "headwise_torch.relevance explains any torch function"
        )
    body, kind = bodies[0], type(bodies[0]).__name__
    if is_sentences:
        return Runner(model, body, "sentence embedder" if hasattr(model, "encode") else "text classifier")
    model, inputs = getattr(model, "_orig_mod", model), body.main_input_name
    if {*tasks} == {"sentence embedder"} and inputs == "input_ids" and not body.config.is_encoder_decoder:
        return Runner(body.base_model, body.base_model, "sentence embedder")
    if task := next((task for ending, task in _TASKS.items() if kind.endswith(ending)), None):
        if (inputs == "input_ids") == (task != "image classifier") or kind.startswith(("CLIP", "Siglip")):
            return Runner(model, body, task)
    elif body.can_generate():
        return Runner(model, body, "encoder-decoder" if body.config.is_encoder_decoder else "language model")
    elif kind.endswith("Model") and not body.config.is_encoder_decoder:
        if inputs == "pixel_values" or (hasattr(body, "get_image_features") and hasattr(body, "get_text_features")):
            return Runner(model, body, "image embedder")
        if inputs == "input_ids":
            return Runner(model, body, "sentence embedder")
    raise UnsupportedModelError(
        f"no task is implemented for a {kind}. headwise_torch.relevance explains any number that it gives"
    )


def _check_left_alone(runner: Runner, request: LoadRequest) -> None:
    """An object is run where it lies, and is never moved or cast."""
    device, dtype = torch_device(request.device), str(runner.body.dtype).removeprefix("torch.")
    if request.revision is not None or request.base is not None:
        raise ConfigError("revision and base go with a hub name or a folder, and not with a model in memory")
    if request.dtype not in (None, dtype) or (
        device is not None and (device.type != runner.device.type or device.index not in (None, runner.device.index))
    ):
        raise UnsupportedModelError(
            f"it runs an object as it is, and this one is in {dtype} on {runner.device}; "
            "move it with .to(), or leave device and dtype out"
        )


def _their_processor(runner: Runner, request: LoadRequest, files: Sequence[Files]) -> Any:
    """transformers' tokenizer, image processor or processor of both; or None."""
    if request.tokenizer is not None and not is_name(request.tokenizer):
        return request.tokenizer
    if isinstance(runner.module, nn.Sequential) and request.tokenizer is None:
        return runner.module.tokenizer
    if request.tokenizer is not None:
        files = [Files(request.tokenizer, None, bool(request.options.get("trust_remote_code")))]
    reads_media = (
        runner.task.startswith("image")
        or runner.body.main_input_name != "input_ids"
        or hasattr(runner.config, "vision_config")
    )
    for each in files:
        try:
            options = each.options | request.options.get("processor_kwargs", {})
            if reads_media and each.has_any(*_PROCESSOR_FILES):
                return transformers.AutoProcessor.from_pretrained(each.location, **options)  # type: ignore[no-untyped-call]
            if "gguf_file" in each.options or each.has_any(*_TOKENIZER_FILES):
                return transformers.AutoTokenizer.from_pretrained(each.location, **options)
        except (ImportError, ValueError) as error:
            raise UnsupportedModelError(
                f"transformers cannot load the processor of {each.name}: {error!s:.600}"
            ) from error
        except OSError as error:
            raise CheckpointError(f"cannot load the processor of {each.name}: {error}") from error
    return None


def _pipeline(name: str, runner: Runner, theirs: Any) -> Pipeline:
    config, task, tokenizer = runner.config, runner.task, getattr(theirs, "tokenizer", theirs)
    labels = [str(config.id2label[index]) for index in range(config.num_labels)] if task.endswith("classifier") else []
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    patch = patch if isinstance(patch := getattr(vision, "patch_size", None), int) else 8
    extractor = getattr(theirs, "image_processor", None) or getattr(theirs, "feature_extractor", None)
    extractor = extractor or (None if isinstance(theirs, transformers.PreTrainedTokenizerBase) else theirs)
    if extractor is None and (task.startswith("image") or runner.body.main_input_name != "input_ids"):
        raise CheckpointError(f"{name} has no preprocessor_config.json; give its processor as tokenizer=")
    processor: Any
    head: Any
    if task.startswith("image"):
        side = side if isinstance(side := getattr(vision, "image_size", None), int) else 224
        processor, ids, context = WholeImageProcessor(extractor, patch, side), [], 0
        head = LabelHead(labels, config.problem_type) if labels else SimilarityHead()
    else:
        vocabulary = _vocabulary(runner, tokenizer)
        ids, context, head = _ordinary_ids(runner, vocabulary), vocabulary.context_length, NextTokenHead(vocabulary)
        if runner.body.main_input_name != "input_ids" and task == "encoder-decoder":
            start = _decoder_prompt(runner)[0]
            processor = MediaSourceProcessor(vocabulary, extractor, patch, start, partial(_start_of, runner))
        elif task == "language model" and getattr(theirs, "image_processor", None) is not None:
            processor = VisionLanguageProcessor(vocabulary, name, theirs, patch, ids[:7])
        else:
            processor, head = _text_parts(name, runner, vocabulary, tokenizer, labels, ids)

    engine = TransformersEngine(runner, processor.example, ids, context)

    def digests(chats: bool, generates: bool) -> dict[str, str]:
        settings = runner.body.generation_config if generates else None
        template, inner = getattr(theirs, "chat_template", None), getattr(tokenizer, "backend_tokenizer", None)
        # A call of the tokenizer leaves its padding and truncation behind.
        rules = inner and {k: v for k, v in json.loads(inner.to_str()).items() if k not in ("padding", "truncation")}
        return {"checkpoint": engine.digest(template, rules, settings)}

    reads_media = task.startswith("image") or {"image", "audio"} & {*processor.arguments}
    return Pipeline(
        name=name,
        task=task,
        config=config.to_dict(),
        processor=processor,
        engine=engine,
        head=head,
        digests=digests,
        defaults=IMAGE_DEFAULTS if reads_media else {},
    )


def _text_parts(
    name: str, runner: Runner, vocabulary: Vocabulary, tokenizer: Any, labels: list[str], ids: list[int]
) -> tuple[Any, Any]:
    config, task, model = runner.config, runner.task, runner.module
    if isinstance(model, nn.Sequential) and task == "sentence embedder":
        embedder = SentenceProcessor(vocabulary, model)
        return embedder, SimilarityHead(embedder.settings.similarity)
    ends = [config.eos_token_id] if config.is_encoder_decoder and not runner.generates else []
    processor, head = text_parts(
        task,
        vocabulary,
        config.to_dict(),
        chat_template=ChatTemplate(name, getattr(tokenizer, "chat_template", None), vocabulary.tokenizer),
        labels=labels[: getattr(model, "num_labels", None)],  # a cross-encoder may have fewer than its body
        token_type_count=getattr(config, "type_vocab_size", 0) or 0,
        decoder_prompt=_decoder_prompt(runner) if task == "encoder-decoder" else [],
        example_ids=ids[:7] + ends,
    )
    return CrossEncoderProcessor(processor, model) if isinstance(model, nn.Sequential) else processor, head


def _vocabulary(runner: Runner, theirs: Any) -> Vocabulary:
    body, text = runner.body, runner.config.get_text_config(decoder=True)
    inner = getattr(theirs, "backend_tokenizer", None)
    if inner is None and isinstance(theirs, transformers.PreTrainedTokenizerBase):
        raise UnsupportedModelError(
            f"its {type(theirs).__name__} is not built on `tokenizers`, so it cannot say which characters a token is"
        )
    tokenizer = None if inner is None else Tokenizer(inner, theirs.special_tokens_map, theirs.init_kwargs)
    limits = (value for key in _CONTEXT_KEYS if isinstance(value := getattr(text, key, None), int) and value > 0)
    context = next(limits, _NO_LIMIT)
    for name, module in body.named_modules():  # RoBERTa's positions start after its pad's id
        if (
            name.endswith("embeddings.position_embeddings")
            and isinstance(module, nn.Embedding)
            and module.padding_idx is not None
        ):
            context = min(context, module.num_embeddings - module.padding_idx - 1)
    size = getattr(text, "vocab_size", None) or body.get_input_embeddings().num_embeddings
    return Vocabulary(size, context, tokenizer)


def _ordinary_ids(runner: Runner, vocabulary: Vocabulary) -> list[int]:
    """Fourteen tokens that no config or tokenizer gives a role."""
    configs = (runner.config, runner.config.get_text_config(decoder=True))
    named = [value for config in configs for key, value in vars(config).items() if key.endswith(("_id", "_index"))]
    special = {
        *(vocabulary.tokenizer.added_tokens_decoder if vocabulary.tokenizer else ()),
        *(x for x in named if isinstance(x, int)),
    }
    known = min(vocabulary.size, vocabulary.tokenizer.vocab_size if vocabulary.tokenizer else vocabulary.size)
    ids = [token for token in (*range(known // 3, known), *range(known // 3)) if token not in special][:14]
    return (ids * 14)[:14]


def _decoder_prompt(runner: Runner) -> list[int]:
    stored = runner.body.generation_config
    start = next(
        (
            x
            for x in (stored.decoder_start_token_id, runner.config.decoder_start_token_id, stored.bos_token_id)
            if x is not None
        ),
        None,
    )
    if start is None:
        raise CheckpointError("neither generation_config.json nor config.json has a decoder_start_token_id")
    return [start, *([] if stored.forced_bos_token_id is None else [stored.forced_bos_token_id])]


def _start_of(runner: Runner, source: ModelInput, language: str | None) -> list[int]:
    """The tokens with which `generate` starts the decoder. Whisper's name the language, which it may have to detect."""
    if language is None and not hasattr(runner.body, "detect_language"):
        return _decoder_prompt(runner)

    class FoundError(Exception):
        pass

    def stop(input_ids: Any, scores: Any) -> Any:
        raise FoundError(input_ids[0].tolist())

    try:
        with runner.borrowed(), torch.no_grad():
            options = {"logits_processor": transformers.LogitsProcessorList([stop]), "num_beams": 1} | (
                {"language": language} if language else {}
            )
            runner.module.generate(**runner.tensors(Batch.of([source])), **options)
    except FoundError as found:
        return list(found.args[0])
    raise UnsupportedModelError("its generate does not show how its decoder starts")
