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
    """What a `Family` loads: `config` (the values of config.json), `tensor_names`, `tensor(name)`, `shape(name)`."""

    def __init__(self, source: Source) -> None:
        self._source, self._name = source, source.name
        self._sources = [source]  # an adapter's files come before its base's
        self._values = source.json("config.json") or {}
        self._config = Config(self._values)

    @property
    def config(self) -> Mapping[str, Any]:
        return self._values

    @property
    def tensor_names(self) -> list[str]:
        return list(self._shards)

    def tensor(self, name: str) -> NDArray[Any]:
        """A float tensor, with bfloat16 widened to float32."""
        stored = self._stored(name)
        return copy_floats(stored, np.empty(stored.shape, stored.dtype if stored.dtype.kind == "f" else np.float32))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shard(name).shape(name)

    def _set(self, **values: Any) -> None:
        """Change the config, before a family reads it."""
        self._values = self._values | values
        self._config = Config(self._values)

    def _add(self, prefix: str, file: TensorFile) -> None:
        """Take in the tensors of one more file, with `prefix` before each name."""
        self._shards |= {prefix + name: Alias(file, name) for name in file.names}

    def _stored(self, name: str) -> NDArray[Any]:
        return self._shard(name).stored(name)

    def _shard(self, name: str) -> Tensors:
        if name not in self._shards:
            raise CheckpointError(f"the tensor {name} is missing")
        return self._shards[name]

    @cached_property
    def _shards(self) -> dict[str, Tensors]:
        """What holds each tensor."""
        shards: dict[str, Tensors] = {}
        for file_name in self._weight_files():
            if (path := self._source.file(file_name)) is None:
                raise CheckpointError(f"the file {file_name} is missing, although {_INDEX} lists it")
            shard = TensorFile(path)
            if repeated := shards.keys() & shard.names:
                raise CheckpointError(f"the tensor {min(repeated)} is in {file_name} and in another file")
            shards |= dict.fromkeys(shard.names, shard)
        return shards

    def _weight_files(self) -> list[str]:
        if self._source.file("model.safetensors") is not None:
            return ["model.safetensors"]
        if (index := self._source.json(_INDEX)) is not None:
            listed = index.get("weight_map")
            if not isinstance(listed, dict) or any(PurePath(str(name)).name != name for name in listed.values()):
                raise CheckpointError(f"{_INDEX} must have a weight_map from tensors to the names of files beside it")
            return sorted(set(listed.values()))
        if pickle := next((name for name in _PICKLES if self._source.has_file(name)), None):
            raise CheckpointError(
                f"its weights are only in a pickle ({pickle}), which can run code and is never opened; "
                "convert it to safetensors"
            )
        raise CheckpointError(f"it has neither model.safetensors nor {_INDEX}")
