"""Turns the plan of a network that gives a state for each token into that of a classifier or an embedder."""

import warnings
from dataclasses import replace

from headwise import Linear, Module
from headwise_models._checkpoints.adapter import Adapted
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.sentence_settings import MODULES, SentenceSettings
from headwise_models._checkpoints.source import Source
from headwise_models._checkpoints.table import Table
from headwise_models._checkpoints.tensor_file import TensorFile
from headwise_models._errors import CheckpointError
from headwise_models._family import Plan
from headwise_models._networks.blocks import BLANK
from headwise_models._networks.ends import Chain, Pool, Pooled

_HEADS = r"(\w+\.)?(lm_head|embed_out|score|cls|classifier|pre_classifier|qa_outputs|vocab_\w+|head|decoder)\..*"


def is_bare(architecture: str) -> bool:
    """Whether it is a body with no head."""
    return architecture.endswith("Model") and not architecture.endswith("HeadModel")


def sentence_settings(checkpoint: Checkpoint, architecture: str, wanted: bool) -> SentenceSettings | None:
    """Those of a checkpoint that sentence-transformers saved as an embedder.

    A hub model that is in the cache is asked for modules.json only if it may well have one, or one is `wanted`.
    """
    has_head, sources = not is_bare(architecture), checkpoint.sources
    is_likely = wanted or not has_head or architecture.endswith("ForMaskedLM")
    if isinstance(checkpoint, Adapted) and has_head and checkpoint.settings.architecture_endings:
        sources = sources[:-1]  # it was trained for that head, whatever its base is for
    for source in sources:
        source.fetch_for_later(MODULES)
        is_asked = is_likely or (source.folder / MODULES).is_file()
        if is_asked and (settings := SentenceSettings.read(source, has_head)) is not None:
            _add_dense_tensors(checkpoint, source, settings)
            return settings
    return None


def _add_dense_tensors(checkpoint: Checkpoint, source: Source, settings: SentenceSettings) -> None:
    for folder, *_ in settings.dense:
        if (path := source.file(f"{folder}/model.safetensors")) is None:
            raise CheckpointError(f"it has no {folder}/model.safetensors; a pickle can run code, and is never opened")
        checkpoint.add_file(f"{folder}/", TensorFile(path))
        checkpoint.source.is_whole = False


def embedder_plan(plan: Plan, name: str, settings: SentenceSettings | None) -> Plan:
    if plan.task not in ("sentence embedder", "language model"):
        raise CheckpointError(
            f"its family has no sentence embedder, which {MODULES if settings else 'expect'} asks for"
        )
    if settings is None:
        pooling, said = ("lasttoken", "last token") if plan.task == "language model" else ("mean", "tokens' mean")
        settings = SentenceSettings((pooling,))
        warnings.warn(f"{name} has no {MODULES} to say how it pools, so it embeds a text as its {said}", stacklevel=5)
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
