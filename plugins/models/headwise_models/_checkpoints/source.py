"""A checkpoint's files: a folder, or one commit of a repository on the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from headwise._internal.services import PathLike
from headwise_models._checkpoints.hub import download
from headwise_models._errors import CheckpointError, ModelNotFoundError

_Content = TypeVar("_Content")
Stamp: TypeAlias = tuple[int, int, int]
_LFS_POINTER = b"version https://git-lfs."
ADAPTER_CONFIG = "adapter_config.json"
# What reads a model's input. These files belong together, so they all come from one place.
_PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer.*.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
)
# These are downloaded as a hub name is resolved. The weights wait until the config is known to be supported.
_SMALL_FILES = (
    *_PROCESSOR_FILES,
    *("config.json", "generation_config.json", "model.safetensors.index.json", ADAPTER_CONFIG),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]_*/config.json"),
)


class Source:
    """The files as they were when it was made. To ask for one that has been saved over since then is an error.

    Args:
        marks: it must have one of these files.

    Attributes:
        processor: where the files of the tokenizer or the image processor are, if not here.
        is_whole: whether its files hold the very weights that are loaded.
    """

    def __init__(self, model: PathLike, revision: str | None = None, marks: Sequence[str] = ("config.json",)) -> None:
        self.name = os.fspath(model)
        self.processor: Source | None = None
        self.is_whole = True
        path = Path(os.path.expanduser(self.name)).absolute()
        if os.path.isfile(path):
            raise ModelNotFoundError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        self.is_on_hub = not (self.name and os.path.isdir(path))
        self.folder = (
            download(self.name, revision, [*_SMALL_FILES, *map(escape, marks)], True) if self.is_on_hub else path
        )
        try:
            names = os.listdir(self.folder) if self.folder.exists() else []  # the hub makes no folder for no files
            self._stamps = {name: stamp_of(self.folder / name) for name in names}
        except OSError as error:
            raise CheckpointError(f"cannot read {self.folder}: {error.strerror}") from error
        if not any(map(self.file, marks)):
            raise ModelNotFoundError(f"{self.name} has no {marks[0]}{self.cache_note}, so it is not a checkpoint")

    @property
    def cache_note(self) -> str:
        """For a message that says that a file is missing."""
        return " (on the hub, or in the cache if the hub cannot be reached)" if self.is_on_hub else ""

    def fetch(self, names: Sequence[str], quiet: bool = False) -> None:
        """Download those of a hub model's large files that it has, and the cache does not."""
        if self.is_on_hub and (missing := [escape(name) for name in names if not (self.folder / name).is_file()]):
            download(self.name, self.folder.name, [*_SMALL_FILES, *missing], quiet)  # the folder is named by its commit

    def file(self, name: str) -> Path | None:
        """The local path of a file, or None if the checkpoint has no such file."""
        if self.processor is not None and _is_among(name, _PROCESSOR_FILES):
            return self.processor.file(name)
        if not _is_among(name, _SMALL_FILES):
            self.fetch([name], quiet=not name.endswith(".safetensors"))
        stamp = self.check_unchanged(name, stamp_of(path := self.folder / name))
        if stamp is None:
            return None
        if stamp[1] < 1024 and _read(path).startswith(_LFS_POINTER):
            raise CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")
        return path

    def check_unchanged(self, name: str, stamp: Stamp | None) -> Stamp | None:
        """Return `stamp`, if it is the one that the file had at first. A commit on the hub never changes."""
        first = self._stamps.setdefault(name, stamp) if "/" in name else self._stamps.get(name)
        if stamp != first and not self.is_on_hub:
            raise CheckpointError(f"{self.folder / name} was saved over while the model was loading; load it again")
        return stamp

    def read(self, name: str) -> bytes | None:
        return None if (path := self.file(name)) is None else _read(path)

    def json(self, name: str) -> dict[str, Any] | None:
        return self._parsed(name, dict, "object")

    def json_list(self, name: str) -> list[Any]:
        return self._parsed(name, list, "array") or []

    def _parsed(self, name: str, kind: type[_Content], noun: str) -> _Content | None:
        if (path := self.file(name)) is None:
            return None
        text = _read(path)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(content, kind):
            raise CheckpointError(f"{path} must hold a JSON {noun}, got {type(content).__name__}")
        return content


def stamp_of(file: Path | int) -> Stamp | None:
    """The inode, size and time of a path or a descriptor, which saving over it changes. None if it is no file."""
    if not os.path.isfile(file):
        return None
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
