"""The processor of a model that reads one image."""

from operator import itemgetter
from typing import Any

import numpy as np

from headwise_models._errors import PromptError
from headwise_models._inputs import MediaSegment, ModelInput
from headwise_models._processors.base import Processor
from headwise_models._vision.images import open_image
from headwise_models._vision.patches import Patching
from headwise_models._vision.preprocessor import Preprocessor


class ImageProcessor(Processor):
    """The prompt is the image, which may also be given as `image`.

    Attributes:
        patch_size: (height, width) of the pixels that one number of a map stands for.
    """

    arguments: tuple[str, ...] = ("image",)

    def __init__(self, patch_size: tuple[int, int], image_size: tuple[int, int]) -> None:
        self.patch_size, self._image_size = patch_size, image_size

    def __call__(self, prompt: Any, *, image: Any = None, **_: Any) -> ModelInput:
        if (prompt is None) == (image is None):
            raise PromptError("this model reads one image, and no text")
        return self.process(open_image(image if prompt is None else prompt))

    def example(self) -> ModelInput:
        return self(np.zeros((*self._image_size, 3), np.uint8))

    def process(self, image: Any) -> ModelInput:
        """From a Pillow image in RGB."""
        raise NotImplementedError


class PatchProcessor(ImageProcessor):
    """For the native engine, whose relevance comes by patch."""

    def __init__(self, preprocessor: Preprocessor, patching: Patching) -> None:
        super().__init__(patching.patch, patching.image)
        self._preprocessor = preprocessor

    def process(self, image: Any) -> ModelInput:
        pixels, preview, box = self._preprocessor(image)
        segment = MediaSegment(kind="image", preview=preview, box=box, to_map=itemgetter("pixel_values"))
        return ModelInput((segment,), {"pixel_values": pixels[None]})
