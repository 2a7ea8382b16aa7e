"""Opens a picture as a viewer would show it: upright, in 8-bit colour, and on white where it is transparent."""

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

MOST_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # Pillow hands some others to outside programs


def open_picture(image: object) -> Image:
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
        raise MissingFileError(f"the picture {name} does not exist") from error
    except UnidentifiedImageError as error:
        raise FormatError(f"{name} is damaged, or is not a picture in {', '.join(formats)}; convert it") from error
    except Image.DecompressionBombError as error:
        raise PromptError(f"{name} has more pixels than the limit of {MOST_PIXELS:,}; scale it down") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {name}: {error.strerror}") from error
        raise FormatError(f"{name} is truncated or damaged ({error})") from error


def check_size(name: str, width: int, height: int, most: int = MOST_PIXELS) -> None:
    if not 0 < width * height <= most:
        raise PromptError(f"{name} is {width} x {height} pixels; it must have from 1 to {most:,} of them")


def _as_shown(name: str, picture: Image) -> Image:
    from PIL import Image, ImageOps

    check_size(name, *picture.size)  # from the header, before anything is decoded
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        picture = Image.fromarray(_eight_bits(name, np.asarray(picture), 1 if picture.mode == "F" else 65535))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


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
    return Image.fromarray(_eight_bits("the image", host[..., 0] if host.shape[2:] == (1,) else host, white))


def _eight_bits(name: str, values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white:
        raise PromptError(f"{name} has {values.dtype} values from {low} to {high}; they must be from 0 to {white}")
    return np.asarray(np.rint(values.astype(np.float32) * (255 / white)), np.uint8)
