"""The heads that every encoder of text comes with, and which of them a config asks for."""

from collections.abc import Sequence

from headwise import Module
from headwise_models._checkpoints.config import Config
from headwise_models._errors import CheckpointError
from headwise_models._networks.encoder import Encoder

# By how the name of an architecture ends.
_TASKS = {
    "ForSequenceClassification": "text classifier",
    "ForTokenClassification": "token classifier",
    "ForMaskedLM": "masked language model",
    "ForQuestionAnswering": "question answerer",
    "Model": "sentence embedder",
}


def encoder_architectures(name: str) -> tuple[str, ...]:
    """Those of a family whose classes in transformers start with `name`."""
    return tuple(name + ending for ending in _TASKS)


def encoder_task(config: Config) -> str:
    """A config that names no architecture is a sequence classifier's."""
    named = config.get("architectures") or ["ForSequenceClassification"]
    endings = _TASKS | {"ForPreTraining": "masked language model"}
    names = named if isinstance(named, list) else [named]
    tasks = {task for name in names for ending, task in endings.items() if name.endswith(ending)}
    if len(tasks) != 1:
        raise CheckpointError(f"architectures must name one kind of head, got {named!r}")
    return tasks.pop()


def text_encoder(
    config: Config, stem: Module, layers: Sequence[Module], pool: Module, width: int, vocabulary: int, bias: bool = True
) -> Encoder:
    """An `Encoder` with the head of its task. `pool` must keep the tokens' axis, except for a sequence classifier."""
    config.require("is_causal", False)
    task, tied = encoder_task(config), config.flag("tie_word_embeddings", True)
    outputs = {"masked language model": vocabulary, "question answerer": 2}.get(task) or len(config.labels())
    network = Encoder(stem, layers, pool, width, outputs, vocabulary=vocabulary, bias=bias)
    if tied and task == "masked language model":
        network.head.weight = network.embedding
    return network
