"""The seam between a model's weights and all that is done with them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from headwise import ConfigError, LRPConfig
from headwise.backend import Array, Backend
from headwise.ops import Keep, MarkOp, Observer, Pass, Stage, Tape
from headwise_models._arrays import Floats
from headwise_models._generating.detokenizer import NewToken
from headwise_models._inputs import Batch, ModelInput
from headwise_models._options import ExplainOptions
from headwise_models._results.run import HeadWeights
from headwise_models._stages.catalog import LOGITS, Catalog
from headwise_models._stages.editor import Editor
from headwise_models._text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Call:
    """One forward pass.

    Attributes:
        observers: they see each stage that the engine has, in this order.
        last: only so many final positions of the output are needed. An engine may give more.
        until: an observer ends the pass at this stage, by raising `StageReachedError`.
        linked_layers: blocks that must not be recomputed, since an observer carries a value from one to another.
        step: to be called after each block.
    """

    batch: Batch
    observers: Sequence[Observer] = ()
    last: int | None = None
    until: Stage | None = None
    linked_layers: Collection[int | None] = ()
    step: Callable[[], None] = lambda: None


class Seed(NamedTuple):
    """What the outputs at one place count for in a score. If it is `centered`, their mean is subtracted too."""

    row: int
    position: int
    weights: Floats
    centered: bool


@dataclass(frozen=True, kw_only=True)
class InputRelevance:
    """What a reverse pass left at the inputs, as arrays of the engine's backend.

    Attributes:
        tokens: (N, L) for each source, or None for one that has no tokens.
        features: for each of the batch's, in the form that its processor maps back to pixels or time.
        positions, softmax: (N,) that learned positions and softmaxes absorbed where no observer saw it.
    """

    tokens: Sequence[Array | None]
    features: Mapping[str, Array] = field(default_factory=dict)
    positions: Array | None = None
    softmax: Array | None = None


class Recording(ABC):
    """A forward pass, kept for any number of reverse passes."""

    @abstractmethod
    def outputs(self, rows: Sequence[int], positions: Sequence[int]) -> Floats:
        """(len(rows), width) on the host. Positions count from the end; an output with no tokens has only -1."""

    @abstractmethod
    def reverse(self, seeds: Sequence[Seed], kind: Pass, config: LRPConfig) -> InputRelevance:
        """One pass for the sum of the seeds. The call's observers see it."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Attributes:
    settings: the caller's, by transformers' names, in place of the checkpoint's. None turns one off.
    silent_ids: tokens that add nothing to the text.
    """

    prompt: ModelInput
    max_new_tokens: int
    settings: Mapping[str, Any]
    seed: int | None
    stop_at_eos: bool
    tokenizer: Tokenizer | None
    silent_ids: Sequence[int]
    editor: Editor | None


class Engine(ABC):
    """Runs a model. Each row of a batch must come out as it would alone.

    Attributes:
        name: what `load(engine=)` calls it.
        takes_padding: if not, it is only given rows of one length, and a row with features by itself.
        takes_batches: if not even that, it is given one row at a time.
        eos_token_ids: the tokens at which generation stops.
        unknown_layers: the names of any that write to the residual stream, and have no stage of heads or of an MLP.
    """

    name: str
    backend: Backend
    dtype: str
    layer_count: int
    takes_padding = takes_batches = True
    eos_token_ids: tuple[int, ...] = ()
    unknown_layers: Sequence[str] = ()

    @abstractmethod
    def forward(self, call: Call) -> Array:
        """The outputs, (N, positions, width) or (N, width), after `observed_logits`. It keeps nothing."""

    @abstractmethod
    def record(self, call: Call, options: ExplainOptions, true_gradient: bool = False) -> Recording:
        """A forward pass for `options`. It refuses by name any option that it does not follow."""

    @abstractmethod
    def memory_needed(self, model_input: ModelInput, options: ExplainOptions | None, last: int | None) -> int:
        """About how many bytes `record` takes for one row of this size; or, with no options, `forward`."""

    def check_causal(self, prompt: ModelInput) -> None:  # noqa: B027
        """Refuse a prompt after which an output would see later tokens, since an answer is scored in one pass."""

    def generate(self, request: GenerationRequest) -> Iterator[NewToken]:
        """It checks the settings at once, and makes tokens as they are asked for."""
        raise ConfigError(f"the {self.name} engine has no generate")

    def lens(self, call: Call, catalog: Catalog, position: int) -> dict[int, Floats]:
        """By layer, the outputs (width,) of one row if the blocks after that layer were left out."""
        raise ConfigError(f"the {self.name} engine has no lens")

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every weight on the host."""
        raise ConfigError(f"the {self.name} engine has no state_dict")

    def head_weights(self, layer: int) -> HeadWeights:
        raise ConfigError(f"the {self.name} engine has no head_weights")


def observed_logits(backend: Backend, logits: Array, call: Call) -> Array:
    """Show the outputs to the call's observers, as the stage "logits", and return what they make of them."""
    if not call.observers:
        return logits
    tape, axes = Tape(backend, Keep.NOTHING, call.observers), ("batch", *["tokens"] * (logits.ndim - 2), "width")
    return tape.apply(LOGITS, MarkOp(), tape.input(logits, axes, len(call.batch.masks) - 1)).data
