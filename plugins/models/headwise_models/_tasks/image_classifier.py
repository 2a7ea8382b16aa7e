"""A classifier of pictures: logits and explanation."""

from dataclasses import replace
from typing import Any

import numpy as np

from headwise import DTypeError, asarray, to_numpy
from headwise.backend import Array
from headwise.checks import has_shape
from headwise.ops import Gamma, Role
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._errors import PromptError
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.findings import verdict
from headwise_models._explaining.image_explanation import ImageExplanation
from headwise_models._explaining.method import Method, Rules
from headwise_models._explaining.scores import Ask, Floats
from headwise_models._explaining.taps import Reading, Trace
from headwise_models._family import Plan
from headwise_models._networks.network import Feed
from headwise_models._tasks.model import Classifier, needed
from headwise_models._tasks.reading import Batch
from headwise_models._vision.images import open_picture
from headwise_models._vision.patches import Patching
from headwise_models._vision.preprocessor import Preprocessor


class ImageClassifier(Classifier):
    """What `load` returns for an image classifier.

    An image is a path, a Pillow image, or an array (rows, cols) or (rows, cols, channels): of 8 or 16 bits, or of
    floats from 0 to 1.

    Attributes:
        name: the hub name or folder that it came from.
        config: the values of its config.json.
        labels: the name of each logit.
    """

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        self._patching: Patching = needed(plan, "patching")
        self._preprocessor = Preprocessor(self._source, self._patching)

    def preprocess(self, image: Any) -> Array:
        """An image -> the pixels that `logits` takes, (1, channels, height, width)."""
        return self._on_device(self._preprocessor(open_picture(image))[0][None])

    def logits(self, pixels: Any, *, edit: Edits = ()) -> Array:
        """Preprocessed pixels (N, channels, height, width) -> (N, labels), as an array of the model's device."""
        backend = self._network.backend
        pixels = pixels if backend.owns(pixels) else to_numpy(pixels)
        has_shape("pixels", pixels.shape, "N", self._patching.channels, "height", "width")
        if "float" not in str(pixels.dtype):
            raise DTypeError(f"pixels must be floats, as preprocess(image) gives them, got dtype {pixels.dtype}")
        return self._logits(Feed([self._patching.cut(backend, self._on_device(pixels))]), edit)

    def explain(
        self,
        image: Any,
        *,
        target: int | str | None = None,
        contrast: int | str | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        gamma: float = 0.25,
        rules: Rules = None,
        edit: Edits = (),
    ) -> ImageExplanation:
        """How much each patch of `image` adds to the score of a label.

        `target` and `contrast` are label names in any letter case, or indices. The target is by default the predicted
        label. `gamma` is how much linear layers favour the terms that have their output's sign; 0 gives the epsilon
        rule, as for text, whose maps of pictures are mostly noise. The other options are those of
        `LanguageModel.explain`.
        """
        ask = Ask(0, -1, self._label("target", target), self._label("contrast", contrast))
        usual, method = Gamma(gamma), Method(score, attention, recompute, rules=rules, edit=edit).check(self._network)
        if usual.gamma and "*" not in (rules or {}):
            method = replace(method, rules={**(rules or {}), "*": usual})
        pixels, picture = self._preprocessor(open_picture(image))
        patches = self._patching.cut(self._network.backend, self._on_device(pixels[None]))
        (found,), grid = self._findings(Feed([patches]), method, [ask]), tuple(patches.shape[1:3])

        fields = replace(found, trace=_by_patch(found.trace)).evidence(0, np.arange(grid[0] * grid[1]))
        del fields["attention_maps"]
        for name in ("relevance", "layer_relevance"):
            fields[name] = fields[name].reshape(*fields[name].shape[:-1], *grid)
        return ImageExplanation(
            model=self.name,
            patch_size=self._patching.patch,
            input_size=(pixels.shape[1], pixels.shape[2]),
            gamma=usual.gamma,
            picture=picture,
            **verdict(found.scores[0], self.labels.__getitem__),
            **fields,
        )

    def _batch(self, prompts: Any, last: int | None) -> Batch:
        images = prompts if isinstance(prompts, list | tuple) else [prompts]
        pixels = [self._preprocessor(open_picture(image))[0] for image in images]
        if len(sizes := {each.shape[1:] for each in pixels}) != 1:
            raise PromptError(f"run takes one or more pictures that come to one size, got the sizes {sorted(sizes)}")
        return Batch(Feed([self._patching.cut(self._network.backend, self._on_device(np.stack(pixels)))]), {})

    def _trial(self) -> Feed:
        return self._batch(np.zeros((*self._patching.image, 3), np.uint8), None).feed

    def _on_device(self, pixels: Any) -> Array:
        return asarray(pixels, device=self._network.backend, dtype=self.dtype)


def _by_patch(trace: Trace) -> Trace:
    """One picture's trace, as that of a text whose tokens are the patches. Windows ran as a batch, and are added up."""
    rows, cols = trace.inputs[0].shape[1:]

    def spread(tokens: Floats) -> Floats:
        if tokens.ndim == 1:  # a class token, and then the patches
            return tokens[1:]
        side = 1
        while (-(-rows // side), -(-cols // side)) != tokens.shape:
            side *= 2
        owners = (np.arange(rows)[:, None] // side * tokens.shape[1] + np.arange(cols) // side).ravel()
        return np.asarray((tokens.ravel() / np.bincount(owners))[owners], tokens.dtype)

    def as_text(reading: Reading) -> Reading:
        stage, values = reading
        if stage.role is Role.BLOCK_OUTPUT:
            return Reading(stage, spread(values[0])[None])
        return Reading(stage, values.sum(axis=0, keepdims=True)) if stage.role is Role.HEADS else reading

    softmax = [lost.sum(keepdims=True) for lost in trace.softmax]
    return Trace([trace.inputs[0].reshape(1, -1)], [*map(as_text, trace.readings)], softmax, trace.edits)
