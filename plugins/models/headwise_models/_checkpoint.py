"""A checkpoint's config and tensors, and the strict copy of those tensors into a module."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import Backend, Module
from headwise._progress import progress
from headwise_models._config import Config
from headwise_models._errors import CheckpointError
from headwise_models._source import Source
from headwise_models._tensor_file import TensorFile, copy_floats

_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt", "model.pth", "model.ckpt")


class Stored(NamedTuple):
    """A parameter that a checkpoint keeps in another form: `convert` indexes it out of `name`, which has `shape`."""

    name: str
    shape: tuple[int, ...]
    convert: Callable[[NDArray[Any]], NDArray[Any]]


class _Slabs:
    """Packs weights into large arrays. NumPy asks for huge pages for these, which are far quicker to fill and read."""

    _SIZE, _ALIGNMENT = 1 << 24, 16  # in elements

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._free = np.empty(0, dtype)

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.size > self._free.size:
            self._free = np.empty(max(array.size, self._SIZE), self._free.dtype)
        packed = self._free[: array.size].reshape(array.shape)
        self._free = self._free[array.size + -array.size % self._ALIGNMENT :]
        return copy_floats(array, packed)


class Checkpoint:
    """What a `Family` loads: `config` (the values of config.json), `tensor_names`, `tensor(name)`."""

    def __init__(self, source: Source) -> None:
        self._source = source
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
        stored = self._shard(name).stored(name)
        return copy_floats(stored, np.empty(stored.shape, stored.dtype if stored.dtype.kind == "f" else np.float32))

    def _use_text_config(self) -> None:
        """Make `_config` that of the language model inside a multimodal checkpoint. Outer options still count."""
        inner = self._values.get("text_config")
        if not isinstance(inner, Mapping):
            raise CheckpointError(f"text_config must be an object, got {inner!r}")
        towers = ("text_config", "vision_config")
        outer = {key: value for key, value in self._values.items() if key not in towers and value is not None}
        self._config = Config({**inner, **outer})

    def _prefix(self, *prefixes: str) -> str:
        """The first of `prefixes` that a tensor's name starts with, or "": a bare model is saved without one."""
        return next((p for p in prefixes if any(name.startswith(p) for name in self._shards)), "")

    def _tied_embedding(self, embedding: str, head: str) -> str:
        """The name under which tied weights are stored. A file may hold either copy, or both."""
        if embedding not in self._shards:
            return head if head in self._shards else embedding
        if head in self._shards and not np.array_equal(self.tensor(embedding), self.tensor(head)):
            raise CheckpointError(f"tie_word_embeddings is true, but {head} differs from {embedding}; set it to false")
        return embedding

    def _fill(
        self, module: Module, locate: Callable[[str], str | Stored], unused: str, backend: Backend, dtype: str
    ) -> None:
        """Give each parameter the tensor that `locate` names for it, freeze it, and move `module` to `backend`.

        Every tensor must be used, apart from those that match the pattern `unused`.
        """
        plan = {}
        for name, parameter in module.named_parameters():
            stored = locate(name)
            plan[parameter] = Stored(stored, parameter.data.shape, np.asarray) if isinstance(stored, str) else stored
        for stored in plan.values():
            if (shape := self._shard(stored.name).shape(stored.name)) != stored.shape:
                raise CheckpointError(
                    f"the tensor {stored.name} has shape {shape}, but the config needs {stored.shape}"
                )
        used = {stored.name for stored in plan.values()}
        if extra := [name for name in self._shards if name not in used and not re.fullmatch(unused, name)]:
            raise CheckpointError(
                f"the config has no use for {len(extra)} of the tensors, such as {', '.join(extra[:3])}"
            )
        slabs = _Slabs(np.dtype(np.float64 if dtype == "float64" else np.float32))
        with progress("loading weights", len(plan)) as step:
            for parameter, stored in plan.items():
                view = stored.convert(self._shard(stored.name).stored(stored.name))
                parameter.data = backend.from_numpy(slabs.copy(view), dtype)
                step()
        module.to(backend, dtype).set_requires_grad(False)
        module.set_training(False)

    def _shard(self, name: str) -> TensorFile:
        if name not in self._shards:
            raise CheckpointError(f"the tensor {name} is missing")
        return self._shards[name]

    @cached_property
    def _shards(self) -> dict[str, TensorFile]:
        """The file that holds each tensor."""
        shards: dict[str, TensorFile] = {}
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


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of checkpoint. Plugins return these from the hook `headwise_model_families`.

    Attributes:
        model_type: the value of that key in config.json.
        architectures: the values of that key which the family implements.
        load: makes the model from a checkpoint, a backend and a dtype's name.
    """

    model_type: str
    architectures: tuple[str, ...]
    load: Callable[[Checkpoint, Backend, str], Any]
