"""A hash of the model that was loaded, which results store so that only that model resumes them."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from headwise import Module
from headwise_models._checkpoints.source import Source, stamp_of
from headwise_models._checkpoints.tensor_file import TensorFile

_CHAT_FILES, _GENERATION_FILE = ("tokenizer_config.json", "chat_template.jinja"), "generation_config.json"


class Digest:
    """It is of contents, so a checkpoint may move, but not be trained further in its place.

    Stored results hold it, so what is hashed, and in which order, must never change. The small files are hashed at
    load. The weights take longer to hash than to load, so they wait until the digest is asked for. If their files have
    been saved over by then, the network's own parameters are hashed in their place.
    """

    def __init__(self, source: Source, weights: Sequence[TensorFile]) -> None:
        has_only_vocab = not source.file("tokenizer.json") and (source.folder / "vocab.txt").exists()
        self._always = ["config.json", "vocab.txt" if has_only_vocab else "tokenizer.json"]
        contents = ((name, source.read(name)) for name in (*self._always, *_CHAT_FILES, _GENERATION_FILE))
        self._small = {name: hashlib.sha256(content).digest() for name, content in contents if content is not None}
        self._weights, self._is_whole = [(file.path, file.stamp) for file in weights], source.is_whole

    def hexdigest(self, network: Module, *, chats: bool = False, generates: bool = False) -> str:
        """For a run of `network`, which may use the chat template, or the settings of generation."""
        names = [*self._always, *(_CHAT_FILES if chats else ()), *([_GENERATION_FILE] if generates else ())]
        hashes = [*(self._small.get(name, b"") for name in names), self._weight_hashes or b""]
        files = hashlib.sha256(b"".join(hashes)).hexdigest()[:32]
        if self._is_whole and self._weight_hashes is not None:
            return files
        digest = hashlib.sha256(files.encode())
        for parameter in network.parameters():
            digest.update(network.backend.to_numpy(network.backend.widen(parameter.stored)).tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def _weight_hashes(self) -> bytes | None:
        """None if the files are no longer those that were loaded."""
        hashes = b""
        with suppress(OSError):
            for path, stamp in self._weights:
                with path.open("rb") as file:
                    hashes += hashlib.file_digest(file, "sha256").digest()
                    if stamp_of(file.fileno()) != stamp:
                        return None
            return hashes
        return None
