"""Where a checkpoint's files are: a folder, or the Hugging Face hub and its local cache."""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from headwise.services import PathLike
from headwise_models._errors import CheckpointError, ModelNotFoundError

_Content = TypeVar("_Content")
_LFS_POINTER = b"version https://git-lfs."
_BUSY = {408, 429, 500, 502, 503, 504}  # the answers after which the hub's client tries again
_QUICK_FAILURE = 2.0  # seconds
ADAPTER_CONFIG = "adapter_config.json"
# What reads a model's input. These files belong together, so they all come from one place.
_READER_FILES = re.compile(
    r"tokenizer.*|vocab\..*|merges\.txt|(special_tokens_map|added_tokens|(pre)?processor_config)\.json|.*\.jinja"
)


class Source:
    """Fetches each file only when it is asked for, and all of a hub model's files from one commit.

    Attributes:
        hub_fault: why the hub could not be asked for a file that the cache lacks. The cache is then all that there is.
        unasked: the names of those files.
        mark: the first of `marks` that it has. It must have one.
        reader: where the tokenizer's files are, if not here.
        is_whole: whether its files hold the very weights that are loaded.
    """

    def __init__(self, model: PathLike, revision: str | None = None, marks: Sequence[str] = ("config.json",)) -> None:
        self.reader: Source | None = None
        self.is_whole = True
        self.name, self._revision = os.fspath(model), revision
        self.hub_fault: str | None = None
        self.unasked: set[str] = set()
        self._hub_tried = self._has_downloaded = False
        self._absent: set[str] = set()  # a mirror's 404 leaves no mark in the cache
        path = Path(os.path.expanduser(self.name))
        self._folder = path if self.name and os.path.isdir(path) else None
        if self._folder is None and os.path.isfile(path):
            raise ModelNotFoundError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        self.folder = self._find_mark(marks).parent
        if self._folder is None:
            self._revision = self.folder.name  # the cache names each snapshot after its commit

    def _find_mark(self, marks: Sequence[str]) -> Path:
        faults = []
        for mark in sorted(marks, key=lambda name: not self._is_cached(name)):
            self.mark = mark
            try:
                if (path := self.file(mark)) is not None:
                    return path
            except ModelNotFoundError as error:
                faults.append(error)
                if not _means_absent(error):
                    break
        raise faults[0] if faults else ModelNotFoundError(f"{self.name} has no {marks[0]}, so it is not a checkpoint")

    def _is_cached(self, name: str) -> bool:
        if self._folder is None:
            from huggingface_hub import errors, try_to_load_from_cache

            with suppress(errors.HFValidationError):
                return isinstance(try_to_load_from_cache(self.name, name, revision=self._revision), str)
        return False

    def file(self, name: str) -> Path | None:
        """The local path of a file, or None if the checkpoint has no such file."""
        if self.reader is not None and _READER_FILES.fullmatch(name):
            return self.reader.file(name)
        path = self._download(name) if self._folder is None else self._folder / name
        if path is None or not os.path.isfile(path):
            return None
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        if start == _LFS_POINTER:
            raise CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        return self._parsed(name, dict, "object")

    def json_list(self, name: str) -> list[Any]:
        return self._parsed(name, list, "array") or []

    def _parsed(self, name: str, kind: type[_Content], noun: str) -> _Content | None:
        if (path := self.file(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(content, kind):
            raise CheckpointError(f"{path} must hold a JSON {noun}, got {type(content).__name__}")
        return content

    def fetch_for_later(self, name: str) -> None:
        """If this checkpoint is being downloaded, get a file that only some calls read, so that they work offline."""
        if self.reader is not None and _READER_FILES.fullmatch(name):
            self.reader.fetch_for_later(name)
        elif self._has_downloaded:
            with suppress(ModelNotFoundError):  # the call that needs the file asks again
                self._download(name)

    def has_file(self, name: str) -> bool:
        """Like `file`, but nothing is downloaded."""
        if self._folder is not None:
            return os.path.isfile(self._folder / name)
        if (self.folder / name).is_file() or self.hub_fault is not None:
            return (self.folder / name).is_file()
        from huggingface_hub import file_exists

        try:
            return file_exists(self.name, name, revision=self._revision)
        except Exception:  # this only sharpens a message
            return False

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, name, revision=self._revision)
            if cached is not None:  # a path, or a mark that the file is known not to exist
                return Path(cached) if isinstance(cached, str) else None
            return None if name in self._absent else self._from_hub(name)
        except errors.HFValidationError as error:
            raise ModelNotFoundError(f"{self.name!r} is neither a folder nor a hub name like 'owner/model'") from error
        except errors.GatedRepoError as error:
            raise ModelNotFoundError(
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, then log in with "
                "`hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise ModelNotFoundError(
                f"{self.name} is neither a folder nor a model on the hub; if it is private, set HF_TOKEN"
            ) from error
        except Exception as error:  # the hub's client raises its HTTP library's errors too, and changes that library
            if name != self.mark and _means_absent(error):
                self._absent.add(name)
                return None
            raise ModelNotFoundError(
                f"{self.name} is not a folder, and its {name} is not in the cache and could not be fetched from the "
                f"hub ({_cause(error)}); check the name, the network and HF_HUB_OFFLINE"
            ) from error

    def _from_hub(self, name: str) -> Path | None:
        """If the first request fails, the cache is all that there is. A later failure is an error."""
        from huggingface_hub import hf_hub_download

        if self.hub_fault is None:
            has_answered = self._hub_tried
            try:
                if not self._hub_tried:
                    self._hub_tried = True
                    has_answered = self._probe(name)
                path = Path(hf_hub_download(self.name, name, revision=self._revision))
            except Exception as error:
                if has_answered or name == self.mark or _means_absent(error):
                    raise
                self.hub_fault = _cause(error)
            else:
                self._has_downloaded = True
                return path
        self.unasked.add(name)
        return None

    def _probe(self, name: str, again: bool = True) -> bool:
        """Raise for a dead network, which a download would retry for half a minute. False means a busy hub."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        start = time.monotonic()
        try:
            get_hf_file_metadata(hf_hub_url(self.name, name, revision=self._revision))
        except Exception as error:
            if _statuses(error) & _BUSY:
                return False
            if again and not _statuses(error) and time.monotonic() - start < _QUICK_FAILURE:  # a dropped connection
                return self._probe(name, again=False)
            if not _means_absent(error) or name == self.mark:
                raise
        return True


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


def _means_absent(error: Exception) -> bool:
    """Whether the hub or a mirror said that there is no such file."""
    return 404 in _statuses(error)


def _statuses(error: Exception) -> set[int]:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return {response.status_code for response in responses if response is not None}
