"""Where a checkpoint's files are: a folder, or the Hugging Face hub and its local cache."""

import json
import os
from pathlib import Path
from typing import Any

from headwise._files import PathLike
from headwise_models._errors import CheckpointError, ModelNotFoundError


class Source:
    """Fetches each file only when it is asked for, and all of a hub model's files from one commit."""

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(model), revision
        path = Path(os.path.expanduser(self.name))
        self._folder = path if self.name and os.path.isdir(path) else None
        if self._folder is None and os.path.isfile(path):
            raise ModelNotFoundError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        config = self.file("config.json")
        if config is None:
            raise ModelNotFoundError(f"{self.name} has no config.json, so it is not a checkpoint")
        self.folder = config.parent
        if self._folder is None:
            self._revision = self.folder.name  # the cache names each snapshot after its commit

    def file(self, name: str) -> Path | None:
        """The local path of a file, or None if the checkpoint has no such file."""
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        return self._download(name)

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
            return self.file(name) is not None
        from huggingface_hub import file_exists

        try:
            return file_exists(self.name, name, revision=self._revision)
        except Exception:  # this only sharpens a message
            return False

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, name, revision=self._revision)
            if cached is not None:  # a path, or a mark that the file is known not to exist
                return Path(cached) if isinstance(cached, str) else None
            if name == "config.json":  # one try first: a download would retry a dead network for half a minute
                get_hf_file_metadata(hf_hub_url(self.name, name, revision=self._revision))
            return Path(hf_hub_download(self.name, name, revision=self._revision))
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
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelNotFoundError(
                f"{self.name} is not a folder, and its {name} is not in the cache and could not be fetched from the "
                f"hub ({cause}); check the name, the network and HF_HUB_OFFLINE"
            ) from error


def _means_absent(error: Exception) -> bool:
    """Whether the hub or a mirror said that there is no such file. Offline, the cache is all that there is."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    answers = (getattr(getattr(each, "response", None), "status_code", None) for each in (error, error.__cause__))
    return 404 in answers or isinstance(error.__cause__, OfflineModeIsEnabled)
