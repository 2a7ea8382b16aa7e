"""Turns the plan of a network that gives a state for each token into that of a classifier or an embedder."""

import warnings
from dataclasses import replace

from headwise import Linear, Module
from headwise_models._checkpoints.adapter import Adapted
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.sentence_settings import MODULES, THROUGH_TEMPLATE, SentenceSettings
from headwise_models._checkpoints.source import Source
from headwise_models._checkpoints.table import Table
from headwise_models._errors import UnsupportedModelError
from headwise_models._family import Plan
from headwise_models._networks.blocks import BLANK
from headwise_models._networks.ends import Chain, Pool, Pooled

_HEADS = r"(\w+\.)?(lm_head|embed_out|score|cls|classifier|pre_classifier|qa_outputs|vocab_\w+|head|decoder)\..*"


def is_bare(architecture: str) -> bool:
    """Whether it is a body with no head."""
    return architecture.endswith("Model") and not architecture.endswith("HeadModel")


def sentence_settings(checkpoint: Checkpoint, architecture: str) -> tuple[SentenceSettings, Source] | None:
    """Those of a checkpoint that sentence-transformers saved as an embedder, and the files that they are from."""
    has_head, sources = not is_bare(architecture), checkpoint.sources
    if isinstance(checkpoint, Adapted) and has_head and checkpoint.settings.architecture_endings:
        sources = sources[:-1]  # it was trained for that head, whatever its base is for
    for source in sources:
        if (settings := SentenceSettings.read(source, has_head)) is not None:
            return settings, source
    return None


def default_settings(checkpoint: Checkpoint, architecture: str) -> SentenceSettings:
    """What sentence-transformers does with a checkpoint that has none of its files."""
    source = checkpoint.source
    if source.file("chat_template.jinja") or (source.json("tokenizer_config.json") or {}).get("chat_template"):
        raise UnsupportedModelError(f"it has no {MODULES}, so {THROUGH_TEMPLATE}")
    pooling, words = ("lasttoken", "last token") if architecture.endswith("ForCausalLM") else ("mean", "tokens' mean")
    warnings.warn(
        f"{checkpoint.name} has no {MODULES} to say how it pools, so it embeds a text as its {words}, as "
        "sentence-transformers does",
        stacklevel=5,
    )
    return SentenceSettings((pooling,))


def embedder_plan(plan: Plan, settings: SentenceSettings) -> Plan:
    if plan.task not in ("sentence embedder", "language model"):
        raise UnsupportedModelError("a sentence embedder is not implemented for its family")
    parts: dict[str, Module | str] = {"tokens": Pool(*settings.poolings)}
    width, table = plan.network.embedding.data.shape[1] * len(settings.poolings), {}
    for index, dense in enumerate(settings.dense):
        parts[f"dense_{index}"], width = Linear(width, dense.width, dense.bias, **BLANK), dense.width
        parts |= {f"activation_{index}": dense.activation} if dense.activation else {}
        table[f"pool.dense_{index}"] = f"{dense.folder}/linear"
    return replace(
        _pooled(plan, Pooled(plan.network, Chain(**parts)), table), task="sentence embedder", sentences=settings
    )


def classifier_plan(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """A decoder's head reads the last token that is not its pad token, as it does in transformers."""
    head = Linear(plan.network.head.in_features, len(checkpoint.parsed_config.labels()), False, **BLANK)
    pad = (checkpoint.config.get("text_config") or checkpoint.config).get("pad_token_id")
    network = Pooled(plan.network, Pool("lasttoken"), head, [pad] if isinstance(pad, int) else [])
    return replace(_pooled(plan, network, {"head": "score"}), task="text classifier")


def _pooled(plan: Plan, network: Pooled, added: Table) -> Plan:
    assert isinstance(plan.unused, str)
    tensors = {f"body.{key}": entry for key, entry in plan.tensors.items()}
    return replace(plan, network=network, tensors={**tensors, **added}, unused=f"{plan.unused}|{_HEADS}")
