"""Loads for the native engine: a family's filled network, with the processor and the head of its task."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from headwise import Backend, get_backend
from headwise._internal.checks import float_dtype
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.digest import Digest
from headwise_models._checkpoints.filling import fill
from headwise_models._checkpoints.generation_settings import GenerationSettings
from headwise_models._checkpoints.opening import is_name, loading, open_checkpoint
from headwise_models._engines.native import NativeEngine
from headwise_models._engines.output_layers import EmbeddingOutput, LinearOutput, OutputLayer
from headwise_models._engines.plugin import LoadRequest
from headwise_models._errors import CheckpointError, UnsupportedModelError
from headwise_models._family import TASKS, Plan
from headwise_models._heads.base import Head
from headwise_models._heads.logits import LabelHead
from headwise_models._loading.live_check import check_agrees, refuse_custom_code
from headwise_models._loading.plans import make_plan
from headwise_models._models.by_task import model_for
from headwise_models._options import IMAGE_DEFAULTS
from headwise_models._pipeline import Pipeline
from headwise_models._processors.base import Processor
from headwise_models._processors.image import PatchProcessor
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.chat import ChatTemplate
from headwise_models._text.tokenizer import Tokenizer
from headwise_models._text.tokenizer_files import load_tokenizer
from headwise_models._text_tasks import text_parts
from headwise_models._vision.preprocessor import Preprocessor


def load_native(request: LoadRequest) -> Pipeline:
    if request.options:
        raise UnsupportedModelError(f"the native engine takes no {next(iter(request.options))}")
    if is_name(request.model) and str(request.model).lower().endswith(".gguf"):
        raise UnsupportedModelError(f"the native engine reads safetensors, and {request.model} is a GGUF file")
    model, backend = request.model, get_backend(request.device)
    dtype = float_dtype(request.dtype or "float32", backend)
    checkpoint = open_checkpoint(model, request.revision, request.base, request.tokenizer)
    # To load an object is to check that it is no more than its weights and config, which 16 bits would blur.
    wide = replace(request, device=None, dtype=None, revision=None, base=None)
    if request.base is not None and not is_name(request.base):
        load_native(replace(wide, model=request.base, tokenizer=None, tasks=TASKS))
    if is_name(model) or "16" in dtype:
        if not is_name(model):
            load_native(wide)
        return built(checkpoint, backend, dtype, request.tasks)
    with loading(checkpoint.name):
        refuse_custom_code(model)
    pipeline = built(checkpoint, backend, dtype, request.tasks, in_memory=True)
    assert isinstance(pipeline.engine, NativeEngine)
    with loading(checkpoint.name):
        check_agrees(model_for(pipeline), pipeline.engine.plan, model)
    return pipeline


def built(
    checkpoint: Checkpoint, backend: Backend, dtype: str, tasks: Collection[str] = TASKS, in_memory: bool = False
) -> Pipeline:
    """From the checkpoint's weights and config alone, whatever else has been done to an object."""
    with loading(checkpoint.name, in_memory):
        plan = make_plan(checkpoint, tasks)
        fill(checkpoint, plan.network, plan.tensors, plan.prefixes, str(plan.unused), backend, dtype)
    with loading(checkpoint.name):
        return _pipeline(checkpoint, plan)


def _pipeline(checkpoint: Checkpoint, plan: Plan) -> Pipeline:
    source, network, config, generation = checkpoint.source, plan.network, checkpoint.config, None
    processor: Processor
    head: Head
    if plan.task == "image classifier":
        patching, tokenizer = _needed(plan, "patching"), None
        processor = PatchProcessor(Preprocessor(source, patching), patching)
        head = LabelHead(checkpoint.parsed_config.labels(), config.get("problem_type"))
    else:
        tokenizer = load_tokenizer(source)
        vocabulary = Vocabulary(network.embedding.stored.shape[0], _needed(plan, "context_length"), tokenizer)
        if plan.task in ("language model", "encoder-decoder"):
            generation = GenerationSettings(
                source, checkpoint.parsed_config.values, vocabulary.size, tokenizer is not None
            )
        processor, head = text_parts(
            plan.task,
            vocabulary,
            config,
            chat_template=ChatTemplate.from_source(source, tokenizer),
            labels=checkpoint.parsed_config.labels() if plan.task.endswith("classifier") else [],
            token_type_count=plan.token_types,
            decoder_prompt=generation.decoder_prompt() if generation and plan.task == "encoder-decoder" else [],
            sentences=plan.sentences,
            example_ids=network.trial_ids,
        )
    output_layer: OutputLayer
    if plan.task == "sentence embedder":
        settings = _needed(plan, "sentences")
        output_layer = EmbeddingOutput(network.backend, settings.normalize, settings.truncate_dim)
    else:
        output_layer = LinearOutput(network.head, network.logit_cap)
    return Pipeline(
        name=checkpoint.name,
        task=plan.task,
        config=config,
        processor=processor,
        engine=NativeEngine(plan, output_layer, source, generation),
        head=head,
        digests=partial(_digests, checkpoint.digest, plan, tokenizer),
        defaults=IMAGE_DEFAULTS if plan.patching else {},
    )


def _digests(digest: Digest, plan: Plan, tokenizer: Tokenizer | None, chats: bool, generates: bool) -> dict[str, str]:
    found = {"checkpoint": digest.hexdigest(plan.network, chats=chats, generates=generates)}
    if plan.sentences is not None:
        found["checkpoint"] = hashlib.sha256(f"{found['checkpoint']}{plan.sentences}".encode()).hexdigest()[:32]
    if tokenizer is not None:  # under a key of its own, so that results which lack it can still be resumed
        found["tokenizer"] = hashlib.sha256(json.dumps(tokenizer.config, sort_keys=True).encode()).hexdigest()[:32]
    return found


def _needed(plan: Plan, name: str) -> Any:
    """A field of the plan that its task cannot do without."""
    if (value := getattr(plan, name)) is None:
        raise CheckpointError(f"the family's plan for a {plan.task} must give {name}")
    return value
