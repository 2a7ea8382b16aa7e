"""From a checkpoint to its plan: the family's own, or that of an embedder or a classifier on top of it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from headwise._internal.checks import one_of
from headwise._internal.services import collect
from headwise_models._checkpoints.adapter import Adapted
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.filling import Finder
from headwise_models._checkpoints.tensor_file import open_tensors
from headwise_models._errors import UnsupportedModelError
from headwise_models._family import TASKS, Family, Plan
from headwise_models._loading.pooled_plans import (
    classifier_plan,
    default_settings,
    embedder_plan,
    is_bare,
    sentence_settings,
)
from headwise_models._networks.blocks import blank

_EMBEDDER = "sentence embedder"


def make_plan(checkpoint: Checkpoint, tasks: Collection[str] = TASKS) -> Plan:
    """A plan whose `unused` is a text. Where a checkpoint can serve several tasks, one of `tasks` is chosen.

    The config is checked before any weight is downloaded.
    """
    families, problems = collect("headwise_model_families", Family)
    saved_as = "".join(_architectures(checkpoint)[:1])
    has_new_head = isinstance(checkpoint, Adapted) and _take_adapters_task(checkpoint, families)
    family, architecture = _family(checkpoint, families, problems), "".join(_architectures(checkpoint)[:1])
    checkpoint.parsed_config.refuse_quantised()  # before building thousands of experts
    bare = [name for name in family.architectures if is_bare(name)]
    # To ask for a language model is to ask for that head, whatever sentence-transformers put on top of it.
    found = sentence_settings(checkpoint, architecture) if {_EMBEDDER, "text classifier"} & {*tasks} else None
    settings, source = found if found and _EMBEDDER in tasks else (None, None)
    if embeds := settings is not None or (bool(bare) and {*tasks} == {_EMBEDDER}):
        checkpoint.update_config(architectures=bare[:1])

    def build() -> Plan:
        nonlocal settings
        plan = family.build(checkpoint.parsed_config)
        one_of("the plan's task", plan.task, TASKS)
        checkpoint.parsed_config.check_all_read()
        plan = plan if isinstance(plan.unused, str) else replace(plan, unused=plan.unused(checkpoint))
        is_headless = is_bare(architecture) and _EMBEDDER in tasks and _lacks_head(checkpoint, plan)
        if embeds or is_headless or plan.task == _EMBEDDER:
            return embedder_plan(plan, settings := settings or default_settings(checkpoint, saved_as))
        if plan.task == "language model" and architecture.endswith("ForSequenceClassification"):
            return classifier_plan(plan, checkpoint)
        return plan

    plan = build()
    if isinstance(checkpoint, Adapted):
        if _follow_new_sizes(checkpoint, plan):
            plan = build()
        plan = _merged(checkpoint, plan, has_new_head)
    for dense in settings.dense if settings else ():
        assert source is not None
        checkpoint.add_file(f"{dense.folder}/", open_tensors(source, f"{dense.folder}/model.safetensors"))
    return plan


def _lacks_head(checkpoint: Checkpoint, plan: Plan) -> bool:
    """Whether a decoder's body was adapted without a head, or has none: its embedding is not one."""
    if plan.task != "language model":
        return False
    if isinstance(checkpoint, Adapted) and checkpoint.settings.architecture_endings:
        return True
    if plan.network.head.weight is plan.network.embedding:
        return False
    spellings = Finder(checkpoint, plan.tensors, plan.prefixes).spellings("head.weight", ())
    return not any(place.tensor in checkpoint.shards for place in spellings)


def _take_adapters_task(checkpoint: Adapted, families: Sequence[Family]) -> bool:
    """An adapter may have been trained with another head than its base was saved with. Return whether it was."""
    endings = checkpoint.settings.architecture_endings
    if "ForCausalLM" in endings and "text_config" in checkpoint.config:  # a language model that also takes images
        endings = (*endings, "ForConditionalGeneration")

    def fits(name: str) -> bool:
        return name.endswith(endings) and (endings != ("Model",) or is_bare(name))

    if not endings or any(map(fits, _architectures(checkpoint))):
        return False
    kin = (each.architectures for each in families if each.model_type == checkpoint.config.get("model_type"))
    chosen = next((name for names in kin for name in names if fits(name)), f"...{endings[0]}")
    checkpoint.update_config(architectures=[chosen])
    return True


def _follow_new_sizes(checkpoint: Adapted, plan: Plan) -> bool:
    """An adapter may bring a longer vocabulary, or a head for other labels. Return whether the config changed."""
    checkpoint.match(plan.network, plan.tensors, plan.prefixes, str(plan.unused))
    for name, rows in (sizes := checkpoint.new_sizes()).items():
        if name == "head.weight" and plan.task.endswith("classifier"):
            checkpoint.update_config(id2label=None, label2id=None, num_labels=rows)
        else:
            checkpoint.update_config(vocab_size=rows)
    return bool(sizes)


def _merged(checkpoint: Adapted, plan: Plan, has_new_head: bool) -> Plan:
    checkpoint.match(plan.network, plan.tensors, plan.prefixes, str(plan.unused))
    if checkpoint.merge():
        plan.network.head.weight = blank(*plan.network.embedding.stored.shape)
    old_head = [re.escape(name) for name in checkpoint.untouched if has_new_head and not re.search(r"\.\d+\.", name)]
    return replace(plan, unused="|".join([str(plan.unused), *old_head]))


def _architectures(checkpoint: Checkpoint) -> list[str]:
    named = checkpoint.config.get("architectures") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def _family(checkpoint: Checkpoint, families: Sequence[Family], problems: Sequence[str]) -> Family:
    model_type, named = checkpoint.config.get("model_type"), _architectures(checkpoint)
    for family in families:
        if family.model_type == model_type and all(name in family.architectures for name in named):
            return family
    supported = ", ".join(f"{family.model_type} ({family.architectures[0]})" for family in families)
    found = f"{model_type!r} ({', '.join(named)})" if named else repr(model_type)
    fault = f"may belong to a plugin that is broken ({'; '.join(problems)})" if problems else "is not supported"
    raise UnsupportedModelError(f"the architecture {found} {fault}; the supported ones are {supported}")
