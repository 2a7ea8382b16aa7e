"""Opens an image as a viewer would show it: upright, in 8-bit colour, and on white where it is transparent."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headwise import FileError, FormatError, HeadwiseError, MissingFileError, to_numpy
from headwise_models._errors import PromptError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
WHITE = "headwise.white"  # a key of `Image.info`: 1 if the image was given as floats from 0 to 1
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # Pillow hands some others to outside programs


def open_image(image: object) -> Image:
    """An RGB copy of a file, a Pillow image, or an array (rows, cols) or (rows, cols, 1 to 4 channels)."""
    from PIL import Image, UnidentifiedImageError

    is_path = isinstance(image, str | os.PathLike)
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else "the image"
    try:
        if not is_path:
            return _as_shown(name, image if isinstance(image, Image.Image) else _from_array(image))
        Image.init()
        formats = [kind for kind in _FORMATS if kind in Image.OPEN]
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(Path(name).expanduser(), formats=formats)
        with opened:
            return _as_shown(name, opened)
    except HeadwiseError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"the image {name} does not exist") from error
    except UnidentifiedImageError as error:
        raise FormatError(f"{name} is damaged, or is not an image in {', '.join(formats)}; convert it") from error
    except Image.DecompressionBombError as error:
        raise PromptError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}; scale it down") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {name}: {error.strerror}") from error
        raise FormatError(f"{name} is truncated or damaged ({error})") from error


def check_size(name: str, width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if not 0 < width * height <= limit:
        raise PromptError(f"{name} is {width} x {height} pixels; it must have from 1 to {limit:,} of them")


def _as_shown(name: str, image: Image) -> Image:
    from PIL import Image, ImageOps

    check_size(name, *image.size)  # from the header, before anything is decoded
    image = ImageOps.exif_transpose(image)
    white = 1 if image.mode == "F" else image.info.get(WHITE, 255)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        image = Image.fromarray(_eight_bits(name, np.asarray(image), 1 if image.mode == "F" else 65535))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info[WHITE] = white
    return image


def _from_array(image: object) -> Image:
    from PIL import Image

    if not (isinstance(image, list) or hasattr(image, "shape")):
        raise PromptError(f"image must be a path, a Pillow image or an array, got a {type(image).__name__}")
    host = to_numpy(image)
    if host.dtype.kind not in "buif" or not (host.ndim == 2 or (host.ndim == 3 and 1 <= host.shape[2] <= 4)):
        raise PromptError(
            f"an image array must be numbers of shape (rows, cols) or (rows, cols, 1 to 4 channels), "
            f"got {host.dtype} of shape {host.shape}"
        )
    check_size("the image", host.shape[1], host.shape[0])
    white = 1 if host.dtype.kind in "bf" else 65535 if host.dtype.name == "uint16" else 255
    converted = Image.fromarray(_eight_bits("the image", host[..., 0] if host.shape[2:] == (1,) else host, white))
    converted.info[WHITE] = min(white, 255)
    return converted


def _eight_bits(name: str, values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white:
        raise PromptError(f"{name} has {values.dtype} values from {low} to {high}; they must be from 0 to {white}")
    return np.asarray(np.rint(values.astype(np.float32) * (255 / white)), np.uint8)
