"""The one call to the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headwise_models._errors import ModelNotFoundError


def download(name: str, revision: str | None, patterns: Sequence[str], quiet: bool) -> Path:
    """The cache's folder for the commit that `revision` is now, with the files that match `patterns` in it.

    If the hub cannot be reached, it is the commit that was last seen. `quiet` hides the progress bars.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        bars = Hidden if quiet else None
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=bars))
    except errors.HFValidationError as error:
        raise ModelNotFoundError(f"{name!r} is neither a folder nor a hub name like 'owner/model'") from error
    except errors.GatedRepoError as error:
        raise ModelNotFoundError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, then log in with `hf auth login` or "
            "set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelNotFoundError(f"{name} has no revision {revision!r} on the hub") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelNotFoundError(
            f"{name} is neither a folder nor a model on the hub; if it is private, set HF_TOKEN"
        ) from error
    except Exception as error:  # the hub's client raises its HTTP library's errors too, and changes that library
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise ModelNotFoundError(
            f"{name} is not a folder, and the cache lacks files of it that could not be fetched from the hub "
            f"({cause}); check the name, the network and HF_HUB_OFFLINE"
        ) from error
