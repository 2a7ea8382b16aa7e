"""A classifier of pictures: logits and explanation."""

from typing import Any

import numpy as np

from headwise import DTypeError, LRPConfig, asarray, to_numpy
from headwise._checks import has_shape
from headwise.backend import Array
from headwise_models._attribution import Floats, Trace
from headwise_models._checkpoint import Checkpoint
from headwise_models._classifier import Classifier
from headwise_models._encoder import Encoder
from headwise_models._explanation import located
from headwise_models._gamma import allow_gamma
from headwise_models._image_explanation import ImageExplanation
from headwise_models._images import open_picture
from headwise_models._patches import Patching
from headwise_models._preprocessor import Preprocessor


class ImageClassifier(Classifier):
    """What `load` returns for an image classifier.

    An image is a path, a Pillow image, or an array (rows, cols) or (rows, cols, channels): of 8 or 16 bits, or of
    floats from 0 to 1.

    Attributes:
        name: the hub name or folder that it came from.
        config: the values of its config.json.
        labels: the name of each logit.
    """

    def __init__(self, checkpoint: Checkpoint, network: Encoder, patching: Patching) -> None:
        allow_gamma(network)
        super().__init__(checkpoint, network)
        self._patching, self._preprocessor = patching, Preprocessor(self._source, patching)

    def preprocess(self, image: Any) -> Array:
        """An image -> the pixels that `logits` takes, (1, channels, height, width)."""
        return self._on_device(self._preprocessor(open_picture(image))[0][None])

    def logits(self, pixels: Any) -> Array:
        """Preprocessed pixels (N, channels, height, width) -> (N, labels), as an array of the model's device."""
        backend = self._network.backend
        pixels = pixels if backend.owns(pixels) else to_numpy(pixels)
        has_shape("pixels", pixels.shape, "N", self._patching.channels, "height", "width")
        if "float" not in str(pixels.dtype):
            raise DTypeError(f"pixels must be floats, as preprocess(image) gives them, got dtype {pixels.dtype}")
        return self._logits(self._patching.cut(backend, self._on_device(pixels)))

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
    ) -> ImageExplanation:
        """How much each patch of `image` adds to the score of a label.

        `target` and `contrast` are label names in any letter case, or indices. The target is by default the predicted
        label. `gamma` is how much linear layers favour the terms that have their output's sign; 0 gives the epsilon
        rule, as for text, whose maps of pictures are mostly noise. The other options are those of
        `LanguageModel.explain`.
        """
        asked = self._label("target", target), self._label("contrast", contrast)
        config = LRPConfig(attention=attention, rule="gamma" if gamma else "epsilon", gamma=gamma)
        pixels, picture = self._preprocessor(open_picture(image))
        patches = self._patching.cut(self._network.backend, self._on_device(pixels[None]))
        (chosen,), trace, _ = self._trace(patches, [asked], score, config, exact=False, recompute=recompute)

        grid = trace.inputs.shape[1:]
        found = located(_by_patch(trace), None, 0, np.arange(trace.inputs.size), chosen.value)
        return ImageExplanation(
            model=self.name,
            relevance=trace.inputs[0],
            patch_size=self._patching.patch,
            input_size=(pixels.shape[1], pixels.shape[2]),
            target=self.labels[chosen.target_id],
            target_id=chosen.target_id,
            probability=chosen.probability,
            score_kind=chosen.kind,
            contrast=None if chosen.contrast_id is None else self.labels[chosen.contrast_id],
            contrast_id=chosen.contrast_id,
            prediction=self.labels[chosen.prediction_id],
            prediction_id=chosen.prediction_id,
            attention=config.attention,
            gamma=config.gamma,
            layer_relevance=found["layer_relevance"].reshape(-1, *grid),
            picture=picture,
            **{name: found[name] for name in ("score", "account", "head_relevance", "head_counts")},
        )

    def _on_device(self, pixels: Any) -> Array:
        return asarray(pixels, device=self._network.backend, dtype=self.dtype)


def _by_patch(trace: Trace) -> Trace:
    """One picture's trace, as that of a text whose tokens are the patches. Windows ran as a batch, and are added up."""
    rows, cols = trace.inputs.shape[1:]

    def spread(tokens: Floats) -> Floats:
        if tokens.ndim == 1:  # a class token, and then the patches
            return tokens[1:]
        side = 1
        while (-(-rows // side), -(-cols // side)) != tokens.shape:
            side *= 2
        owners = (np.arange(rows)[:, None] // side * tokens.shape[1] + np.arange(cols) // side).ravel()
        return np.asarray((tokens.ravel() / np.bincount(owners))[owners], tokens.dtype)

    return Trace(
        trace.inputs.reshape(1, -1),
        trace.positioned,
        [spread(layer[0])[None] for layer in trace.layers],
        [heads.sum(axis=0, keepdims=True) for heads in trace.heads],
        [lost.sum(keepdims=True) for lost in trace.softmax],
    )
