"""Models that read an image, and no text."""

from typing import Any

import numpy as np

from headwise import DTypeError, asarray, to_numpy
from headwise._internal.checks import has_shape
from headwise.backend import Array
from headwise_models._arrays import Floats
from headwise_models._inputs import Batch, ModelInput
from headwise_models._models.base import Model
from headwise_models._models.encoders import HasLabels, embed
from headwise_models._running import forward
from headwise_models._stages.edits import Edits


class ImageModel(Model):
    """A prompt is an image: a path, a Pillow image, or an array (rows, cols) or (rows, cols, channels).

    `explain` gives an `ImageExplanation`.
    """

    def preprocess(self, image: Any) -> Array:
        """An image -> the pixels that the model takes, (1, channels, height, width)."""
        pixels = self.pipeline.process(image).features["pixel_values"]
        return asarray(pixels, device=self.pipeline.engine.backend, dtype=self.dtype)


class ImageClassifier(ImageModel, HasLabels):
    """What `load` returns for an image classifier. A target is a label's name or index."""

    def logits(self, pixels: Any, *, edit: Edits = ()) -> Array:
        """Preprocessed pixels (N, channels, height, width) -> (N, labels), as an array of the model's device."""
        pixels = pixels if self.pipeline.engine.backend.owns(pixels) else to_numpy(pixels)
        example = self.pipeline.processor.example()
        has_shape("pixels", pixels.shape, "N", example.features["pixel_values"].shape[1], "height", "width")
        if "float" not in str(pixels.dtype):
            raise DTypeError(f"pixels must be floats, as preprocess(image) gives them, got dtype {pixels.dtype}")
        like = ModelInput(example.segments, {"pixel_values": np.zeros((1, *pixels.shape[1:]), np.float32)})
        return forward.logits(self.pipeline, Batch(size=pixels.shape[0], features={"pixel_values": pixels}), edit, like)


class ImageEmbedder(ImageModel):
    """What `load` returns for a vision model with no head. `explain(image, pair=other)` explains their cosine."""

    def embed(self, images: Any, *, batch_size: int = 32, edit: Edits = ()) -> Floats:
        """A list of images -> (N, width) in NumPy, or one image -> (width,)."""
        return embed(self.pipeline, images, batch_size, edit)
