"""A checkpoint's config and tensors."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise_models._checkpoints.config import Config
from headwise_models._checkpoints.digest import Digest
from headwise_models._checkpoints.source import Source
from headwise_models._checkpoints.tensor_file import Alias, TensorFile, Tensors, copy_floats, open_tensors
from headwise_models._errors import CheckpointError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """A model's config and tensors. The weights are downloaded and opened when a tensor is first asked for.

    Attributes:
        name: what the user called it.
        source: its files. With an adapter, those of the base.
        sources: an adapter's files, and then its base's.
        parsed_config: the config as the family reads it, which notes each key that was read.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.name, self.sources = source, source.name, [source]
        self._values = source.json("config.json") or {}
        self.parsed_config = Config(self._values)

    @property
    def config(self) -> Mapping[str, Any]:
        """The values of config.json."""
        return self._values

    @property
    def tensor_names(self) -> list[str]:
        return list(self.shards)

    @cached_property
    def digest(self) -> Digest:
        """What tells this model from any other, even once its folder has been saved over. A model may keep it."""
        return Digest(self.source, self.weight_files)

    def tensor(self, name: str) -> NDArray[Any]:
        """A float tensor, with bfloat16 widened to float32."""
        stored = self.stored(name)
        return copy_floats(stored, np.empty(stored.shape, stored.dtype if stored.dtype.kind == "f" else np.float32))

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shard(name).shape(name)

    def stored(self, name: str) -> NDArray[Any]:
        return self.shard(name).stored(name)

    def shard(self, name: str) -> Tensors:
        if name not in self.shards:
            raise CheckpointError(f"the tensor {name} is missing")
        return self.shards[name]

    def update_config(self, **values: Any) -> None:
        """Change the config, before a family reads it."""
        self._values = self._values | values
        self.parsed_config = Config(self._values)

    def add_file(self, prefix: str, file: TensorFile) -> None:
        """Take in the tensors of one more file, with `prefix` before each name."""
        self.shards |= {prefix + name: Alias(file, name) for name in file.names}
        self.source.is_whole = False

    @cached_property
    def shards(self) -> dict[str, Tensors]:
        """What holds each tensor."""
        shards: dict[str, Tensors] = {}
        for file in self.weight_files:
            if repeated := shards.keys() & file.names:
                raise CheckpointError(f"the tensor {min(repeated)} is in {file.path.name} and in another file")
            shards |= dict.fromkeys(file.names, file)
        return shards

    @cached_property
    def weight_files(self) -> list[TensorFile]:
        source = self.source
        source.fetch([_WEIGHTS], quiet=source.file(_INDEX) is not None)
        if (source.folder / _WEIGHTS).is_file() or (index := source.json(_INDEX)) is None:
            return [open_tensors(source, _WEIGHTS)]
        listed = index.get("weight_map")
        if not isinstance(listed, dict) or any(PurePath(str(name)).name != name for name in listed.values()):
            raise CheckpointError(f"{_INDEX} must have a weight_map from tensors to the names of files beside it")
        source.fetch(names := sorted(set(listed.values())))
        if missing := [name for name in names if not (source.folder / name).is_file()]:
            raise CheckpointError(f"the file {missing[0]} is missing{source.cache_note}, although {_INDEX} lists it")
        return [open_tensors(source, name) for name in names]
