"""Reads and writes the files that headwise keeps."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise._errors import FileError, FormatError, MissingFileError

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a new file beside `path`, which takes its place only if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if os.path.exists(target) and not os.path.isfile(target):  # a device or a pipe would be replaced, not written to
        raise FileError(f"cannot write {path}: it is a folder, a device or a pipe, not a file")
    draft = target.with_name(f".{target.stem[:64]}.{secrets.token_hex(4)}{target.suffix}")
    try:
        draft.touch()
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


def write_tensors(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file, atomically, marked as version `version` of the format `kind`."""
    from safetensors.numpy import save

    packed = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(path) as draft:
        draft.write_bytes(save(packed, {**metadata, "format": kind, "format_version": str(version)}))


@contextmanager
def open_safetensors(path: PathLike) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise MissingFileError(f"{path} does not exist, or is not a file")
    try:
        handle = safe_open(os.fspath(path), framework="numpy")
    except SafetensorError as error:
        raise FormatError(f"{path} is truncated or is not a safetensors file ({error})") from error
    except OSError as error:
        raise FileError(f"cannot read {path}: {error}") from error
    with handle:
        yield handle


def read_tensors(path: PathLike, kind: str, newest: int) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """Read what `write_tensors` wrote, in any version of the format up to `newest`."""
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

    with open_safetensors(Path(path).expanduser()) as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != kind:
            raise FormatError(f"{path} is not a {kind} file: its format is {metadata.get('format')!r}")
        if metadata.get("format_version") not in [str(version) for version in range(1, newest + 1)]:
            raise FormatError(
                f"{path} has format version {metadata.get('format_version')!r}, and this headwise reads versions up "
                f"to {newest}; upgrade headwise"
            )
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, metadata
