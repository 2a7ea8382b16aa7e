"""What a model family is, and what it gives for a config."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.sentence_settings import SentenceSettings
from headwise_models._checkpoints.table import Table
from headwise_models._networks.network import Network
from headwise_models._vision.patches import Patching

TASKS = (
    *("language model", "encoder-decoder", "text classifier", "token classifier", "masked language model"),
    *("question answerer", "sentence embedder", "image classifier"),
)


@dataclass(frozen=True)
class Plan:
    """A blank network, the task that it serves, and where a checkpoint keeps its tensors.

    Attributes:
        task: "language model", "encoder-decoder", "text classifier", "token classifier", "masked language model",
            "question answerer", "sentence embedder" or "image classifier".
        tensors: the stored name of each parameter, or of a module above it. `*` stands for an index.
        prefixes: the ways in which the body's names may start. The table is written with the last. A checkpoint
            has the first that any of its tensors starts with, or none, as a bare model does.
        unused: a pattern for the tensors that may be left over, or a function that makes it. Any other is an error.
        context_length: the most tokens that a model of text takes.
        token_types: how many it has.
        patching: how a model of images cuts them up.
        sentences: how an embedder pools. `load` sets it, from the files of sentence-transformers.
    """

    network: Network
    task: str
    tensors: Table
    _: KW_ONLY
    prefixes: Sequence[str] = ()
    unused: str | Callable[[Checkpoint], str] = ""
    context_length: int | None = None
    token_types: int = 0
    patching: Patching | None = None
    sentences: SentenceSettings | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of checkpoint. Plugins return these from the hook `headwise_model_families`.

    Attributes:
        model_type: the value of that key in config.json.
        architectures: the values of that key which the family implements.
        build: makes the plan for a config. Loading stops if it leaves unread an option that changes the maths.
    """

    model_type: str
    architectures: tuple[str, ...]
    build: Callable[[Config], Plan]
