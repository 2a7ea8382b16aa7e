"""From an image to a model's pixels, as preprocessor_config.json says: resize, crop, rescale, normalise."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headwise._internal.checks import finite_number, positive_number, whole_number
from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError, UnsupportedModelError
from headwise_models._vision.images import WHITE, check_size
from headwise_models._vision.patches import Patching, sides

if TYPE_CHECKING:
    from PIL.Image import Image

_FILE = "preprocessor_config.json"
# What each kind of processor does where its file is silent. Resampling filters are numbered as in Pillow.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, "do_center_crop": False},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
}
# What each family's authors trained with, for a checkpoint that has no such file.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"image_mean": 0.5, "image_std": 0.5},
    "swin": {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "resample": 3},
}
_MAX_MODEL_PIXELS = 1024 * 1024
_PREVIEW_SIDE = 768


class Preprocessor:
    def __init__(self, source: Source, patching: Patching) -> None:
        values = (source.json("processor_config.json") or {}).get("image_processor") or source.json(_FILE)
        if not isinstance(values, Mapping | None):
            raise CheckpointError(f"image_processor in processor_config.json must be an object, got {values!r:.200}")
        values = _family_defaults(source, patching) if values is None else values
        if code := values.get("auto_map"):
            raise UnsupportedModelError(f"{_FILE} names code of its own (auto_map={code!r:.200}), which is never run")
        named = values.get("image_processor_type") or values.get("feature_extractor_type")
        named = named or (source.json("config.json") or {}).get("image_processor_type") or "ViT"
        kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
        if kind not in _DEFAULTS:
            raise UnsupportedModelError(f"{_FILE} asks for {named!r}; only ViT's and DeiT's are implemented")
        config = Config(_DEFAULTS[kind] | {key: value for key, value in values.items() if value is not None})
        config.require("do_pad", False)
        config.require("resample", *range(6))

        self._channels, self._resample = patching.channels, config.get("resample")
        size = config.get("size") if config.flag("do_resize", True) else None
        if isinstance(size, int) and "size" in values and not config.flag("default_to_square", True):
            size = {"shortest_edge": size}
        by_edge = isinstance(size, Mapping) and _given(size) == {"shortest_edge"}
        self._shortest = whole_number("shortest_edge", size["shortest_edge"]) if size and by_edge else None
        self._size = None if size is None or by_edge else _rectangle("size", size)
        self._crop = _rectangle("crop_size", config.get("crop_size")) if config.flag("do_center_crop", False) else None
        self._factor = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else None
        normalise = config.flag("do_normalize", True)
        self._mean = [finite_number("image_mean", x) for x in self._each(config, "image_mean")] if normalise else 0.0
        self._std = [positive_number("image_std", x) for x in self._each(config, "image_std")] if normalise else 1.0

    def __call__(
        self, image: Image
    ) -> tuple[NDArray[np.float64], NDArray[np.uint8], tuple[float, float, float, float]]:
        """The pixels (channels, height, width), a preview of the part that they show, and its box as shares."""
        width, height = image.size
        rows, cols = self._size or (height, width)
        if self._shortest is not None:
            rows, cols = (side * self._shortest // min(width, height) for side in (height, width))
        check_size("the resized image", cols, rows)
        kept_rows, kept_cols = self._crop or (rows, cols)
        check_size("the model's input", kept_cols, kept_rows, _MAX_MODEL_PIXELS)
        left, top = (cols - kept_cols) // 2, (rows - kept_rows) // 2
        box = (left, top, left + kept_cols, top + kept_rows)

        seen = (image if self._channels == 3 else image.convert("L")).resize((cols, rows), self._resample).crop(box)
        factor = self._factor or image.info.get(WHITE, 255) / 255  # without rescaling, values stay as they were given
        pixels = (np.atleast_3d(np.asarray(seen, np.float64)) * factor - self._mean) / self._std

        zoom = _PREVIEW_SIDE / max(kept_cols * width / cols, kept_rows * height / rows)
        size = (max(round(kept_cols * width / cols * zoom), 1), max(round(kept_rows * height / rows * zoom), 1))
        if left < 0 or top < 0:  # the crop is larger than the image, and has black margins
            preview = seen.convert("RGB").resize(size)
        else:
            region = (left * width / cols, top * height / rows, box[2] * width / cols, box[3] * height / rows)
            preview = image.resize(size, box=region, reducing_gap=2.0)
        return pixels.transpose(2, 0, 1), np.asarray(preview), (left / cols, top / rows, box[2] / cols, box[3] / rows)

    def _each(self, config: Config, key: str) -> list[object]:
        value = config.get(key, 0.5)
        if isinstance(value, list) and len(value) not in (1, self._channels):
            raise CheckpointError(f"{key} must have one entry for each of {self._channels} channels, got {value}")
        return value if isinstance(value, list) else [value]


def _family_defaults(source: Source, patching: Patching) -> dict[str, Any]:
    family = str((source.json("config.json") or {}).get("model_type"))
    values = _FAMILY_DEFAULTS.get(family, {})
    if not values:
        raise CheckpointError(f"it has no {_FILE} to say how an image is scaled; give an image processor as tokenizer=")
    if patching.channels == 1:
        values = values | {key: round(float(np.mean(values[key])), 3) for key in ("image_mean", "image_std")}
    warnings.warn(
        f"there is no {_FILE}, so images are normalised as for the published {family} models, with the mean "
        f"{values['image_mean']} and the deviation {values['image_std']}",
        stacklevel=2,
    )
    return values | {"size": patching.image}


def _given(size: Mapping[str, Any]) -> set[str]:
    return {key for key, value in size.items() if value is not None}


def _rectangle(name: str, size: object) -> tuple[int, int]:
    if not isinstance(size, Mapping):
        return sides(name, size)
    if _given(size) != {"height", "width"}:
        raise UnsupportedModelError(f"{name}={size} in {_FILE} is not implemented; expected a height and a width")
    return sides(name, (size["height"], size["width"]))
