"""A checkpoint's config and tensors."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.source import Source
from headwise_models._checkpoints.tensor_file import Alias, TensorFile, Tensors, copy_floats
from headwise_models._errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt", "model.pth", "model.ckpt")


class Checkpoint:
    """A model's config and tensors.

    Attributes:
        name: what the user called it.
        source: its files. With an adapter, those of the base.
        sources: an adapter's files, and then its base's.
        parsed_config: the config as the family reads it, which notes each key that was read.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        self.sources = [source]
        self._values = source.json("config.json") or {}
        self.parsed_config = Config(self._values)

    @property
    def config(self) -> Mapping[str, Any]:
        return self._values

    @property
    def tensor_names(self) -> list[str]:
        return list(self.shards)

    def tensor(self, name: str) -> NDArray[Any]:
        """A float tensor, with bfloat16 widened to float32."""
        stored = self.stored(name)
        return copy_floats(stored, np.empty(stored.shape, stored.dtype if stored.dtype.kind == "f" else np.float32))

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shard(name).shape(name)

    def update_config(self, **values: Any) -> None:
        """Change the config, before a family reads it."""
        self._values = self._values | values
        self.parsed_config = Config(self._values)

    def add_file(self, prefix: str, file: TensorFile) -> None:
        """Take in the tensors of one more file, with `prefix` before each name."""
        self.shards |= {prefix + name: Alias(file, name) for name in file.names}

    def stored(self, name: str) -> NDArray[Any]:
        return self.shard(name).stored(name)

    def shard(self, name: str) -> Tensors:
        if name not in self.shards:
            raise CheckpointError(f"the tensor {name} is missing")
        return self.shards[name]

    @cached_property
    def shards(self) -> dict[str, Tensors]:
        """What holds each tensor."""
        shards: dict[str, Tensors] = {}
        for file_name in self._weight_files():
            if (path := self.source.file(file_name)) is None:
                raise CheckpointError(f"the file {file_name} is missing, although {_INDEX} lists it")
            shard = TensorFile(path)
            if repeated := shards.keys() & shard.names:
                raise CheckpointError(f"the tensor {min(repeated)} is in {file_name} and in another file")
            shards |= dict.fromkeys(shard.names, shard)
        return shards

    def _weight_files(self) -> list[str]:
        if self.source.file("model.safetensors") is not None:
            return ["model.safetensors"]
        if (index := self.source.json(_INDEX)) is not None:
            listed = index.get("weight_map")
            if not isinstance(listed, dict) or any(PurePath(str(name)).name != name for name in listed.values()):
                raise CheckpointError(f"{_INDEX} must have a weight_map from tensors to the names of files beside it")
            return sorted(set(listed.values()))
        if pickle := next((name for name in _PICKLES if self.source.has_file(name)), None):
            raise CheckpointError(
                f"its weights are only in a pickle ({pickle}), which can run code and is never opened; "
                "convert it to safetensors"
            )
        raise CheckpointError(f"it has neither model.safetensors nor {_INDEX}")
