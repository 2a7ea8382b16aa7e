"""What every loaded model has, and what those that read text have too."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, DTypeError, to_numpy
from headwise._internal.checks import has_shape, whole_number
from headwise.ops import Stage
from headwise_models._arrays import Flags
from headwise_models._explaining.explain import explain
from headwise_models._pipeline import Pipeline
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._results.explanation import Explanation
from headwise_models._results.run import HeadWeights, Lens, RunResult
from headwise_models._running import forward
from headwise_models._running.generation import text_processor
from headwise_models._stages.edits import Edits
from headwise_models._text.tokenizer import Tokenizer


class Model:
    """Attributes:
    name: the hub name or folder that it came from.
    config: the values of its config.json.
    engine: "native", or the name of the plugin's engine that runs it.
    pipeline: its processor, engine and head.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.name, self.config = pipeline, pipeline.name, dict(pipeline.config)
        self.engine, self.device, self.dtype = pipeline.engine.name, pipeline.engine.backend.name, pipeline.engine.dtype

    def __repr__(self) -> str:
        engine = "" if self.engine == "native" else f", by {self.engine}"
        return f"<{type(self).__name__} {self.name!r} on {self.device!r} in {self.dtype}{engine}>"

    def explain(self, prompt: Any = None, **options: Any) -> Explanation:
        """How much each part of `prompt` adds to a score. The model's class says which score, and what a prompt is.

        Args:
            target: what is explained, by default the prediction. An `Activation` explains a number inside the model.
            contrast: explain the target's logit minus this one's.
            options: those of the class, such as `pair` or `chat`, and those of `ExplainOptions`.
        """
        chosen, arguments = self.pipeline.split_options(options)
        return explain(self.pipeline, [self.pipeline.request(prompt, chosen.edit, **arguments)], chosen)[0]

    def explain_batch(self, prompts: Sequence[Any], **options: Any) -> list[Explanation]:
        """`explain` for each of `prompts`, in passes that fit in memory.

        `targets`, `contrasts`, `pairs`, `ats` and `images` are lists with an entry, or None, for each prompt.
        """
        chosen, arguments = self.pipeline.split_options(options)
        return explain(self.pipeline, self.pipeline.requests(prompts, chosen.edit, **arguments), chosen)

    def run(
        self, prompts: Any = None, *, read: str | Iterable[str] = (), edit: Edits = (), **options: Any
    ) -> RunResult:
        """Run one prompt, or a list of them.

        Args:
            read: names of stages, or glob patterns such as "layers.*.output". A read sees the edited value.
            edit: a `Set`, an `Add`, an `Apply` or a `Hide`, or a list of them, which apply in order.
            options: such as `chat` or `pair`, as in `explain`.
        """
        return forward.run(self.pipeline, prompts, read, edit, **options)

    def stages(self, edit: Edits = ()) -> list[Stage]:
        """What `run` can read, in order, with the stages of the modules that `edit` applies.

        Each has a `name`, a `role`, a `layer` and the `axes` that it is read in.
        """
        return [entry.stage for entry in self.pipeline.catalog(None, edit).entries.values()]

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every weight, in NumPy."""
        return self.pipeline.engine.state_dict()

    def head_weights(self, layer: int) -> HeadWeights:
        """A layer's projections by head, in NumPy. `w.v[h] @ w.o[h]` is the OV matrix of head h."""
        count = self.pipeline.engine.layer_count
        if whole_number("layer", layer, -count) >= count:
            raise ConfigError(f"there is no layer {layer}; the model has {count}, numbered from 0")
        return self.pipeline.engine.head_weights(int(layer) % count)


class HasLens:
    pipeline: Pipeline

    def lens(
        self, prompt: Any = None, top: int = 5, *, at: int | str | None = None, edit: Edits = (), **options: Any
    ) -> Lens:
        """Each layer's output, put straight through the model's final norm or pooling, and its head.

        Args:
            top: how many of the likeliest tokens or labels to name.
            at: the token to look at, if each has logits of its own.
        """
        return forward.lens(self.pipeline, prompt, top, at, edit, **options)


class TextModel(Model):
    """A prompt is a text, or a list of token ids."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None if the checkpoint has none; prompts must then be token ids."""
        return self._vocabulary.tokenizer

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def context_length(self) -> int:
        return self._vocabulary.context_length

    @property
    def _vocabulary(self) -> Vocabulary:
        return text_processor(self.pipeline).vocabulary


def checked_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Flags:
    if mask is None:
        return np.ones(shape, bool)
    if (host := to_numpy(mask)).dtype != bool:
        raise DTypeError(f"{name} must be boolean, true for real tokens, got dtype {host.dtype}")
    has_shape(name, host.shape, *shape)
    return host
