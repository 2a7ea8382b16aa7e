"""Where a checkpoint's files are: a folder, or the Hugging Face hub and its local cache."""

import json
import os
from pathlib import Path
from typing import Any

from headwise._files import PathLike
from headwise_models._errors import CheckpointError, ModelNotFoundError

_LFS_POINTER = b"version https://git-lfs."


class Source:
    """Fetches each file only when it is asked for, and all of a hub model's files from one commit.

    Attributes:
        hub_fault: why the hub could not be asked for a file that the cache lacks. The cache is then all that there is.
    """

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(model), revision
        self.hub_fault: str | None = None
        self._hub_tried = False
        path = Path(os.path.expanduser(self.name))
        self._folder = path if self.name and os.path.isdir(path) else None
        if self._folder is None and os.path.isfile(path):
            raise ModelNotFoundError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        config = self.file("config.json")
        if config is None and self._folder is not None and self.has_file("adapter_config.json"):
            raise CheckpointError(f"{self.name} holds only an adapter, such as LoRA; merge it into its base model")
        if config is None:
            raise ModelNotFoundError(f"{self.name} has no config.json, so it is not a checkpoint")
        self.folder = config.parent
        if self._folder is None:
            self._revision = self.folder.name  # the cache names each snapshot after its commit

    def file(self, name: str) -> Path | None:
        """The local path of a file, or None if the checkpoint has no such file."""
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
        if (path := self.file(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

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
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, name, revision=self._revision)
            if cached is not None:  # a path, or a mark that the file is known not to exist
                return Path(cached) if isinstance(cached, str) else None
            if not self._hub_tried:
                self._try_hub(name)
            return None if self.hub_fault else Path(hf_hub_download(self.name, name, revision=self._revision))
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
            if name != "config.json" and _means_absent(error):
                return None
            raise ModelNotFoundError(
                f"{self.name} is not a folder, and its {name} is not in the cache and could not be fetched from the "
                f"hub ({_cause(error)}); check the name, the network and HF_HUB_OFFLINE"
            ) from error

    def _try_hub(self, name: str) -> None:
        """Ask once before any download, which would retry a dead network for half a minute."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        self._hub_tried = True
        try:
            get_hf_file_metadata(hf_hub_url(self.name, name, revision=self._revision))
        except Exception as error:
            if name == "config.json":
                raise
            self.hub_fault = None if _means_absent(error) else _cause(error)


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


def _means_absent(error: Exception) -> bool:
    """Whether the hub or a mirror said that there is no such file."""
    answers = (getattr(getattr(each, "response", None), "status_code", None) for each in (error, error.__cause__))
    return 404 in answers
