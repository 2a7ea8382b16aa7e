"""The strict copy of a checkpoint's tensors into a network."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import Backend, Module, Parameter
from headwise._internal.services import progress
from headwise.backend import NarrowWeight
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.table import Place, Table, places
from headwise_models._checkpoints.tensor_file import TensorFile, copy_floats
from headwise_models._errors import CheckpointError, UnsupportedModelError

_16_BIT: dict[Any, str] = {np.dtype("<u2"): "bfloat16", np.dtype("<f2"): "float16"}
_MIN_16_BIT = 1 << 16  # weights; a smaller matrix is not worth a compiled matmul


class Weight(NamedTuple):
    """A parameter of a network, or one of a module's `host_arrays`, under one of its names."""

    name: str
    module: Module
    value: Parameter | NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.value.stored if isinstance(self.value, Parameter) else self.value).shape)


def named_weights(network: Module) -> Iterator[Weight]:
    for path, module in network.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Parameter) or (attribute in getattr(module, "host_arrays", ()) and value is not None):
                yield Weight(f"{path}.{attribute}".removeprefix("."), module, value)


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
        if array.dtype != packed.dtype:
            return copy_floats(array, packed)
        packed[...] = array
        return packed


class Finder:
    """Looks up a family's table, with the prefix that this checkpoint has. The arguments are those of `Plan`.

    Attributes:
        used: the tensors that have been found.
    """

    def __init__(self, checkpoint: Checkpoint, table: Table, prefixes: Sequence[str]) -> None:
        self._checkpoint, self._table, self._present = checkpoint, table, set(checkpoint.tensor_names)
        self._written = prefixes[-1] if prefixes else ""
        self.prefix = next((p for p in prefixes if any(name.startswith(p) for name in self._present)), "")
        self.used: set[str] = set()

    def spellings(self, name: str, shape: tuple[int, ...]) -> list[Place]:
        """Each place where a checkpoint may keep the parameter `name`."""
        return [
            replace(place, tensor=self.prefix + place.tensor.removeprefix(self._written))
            if place.tensor.startswith(self._written)
            else place
            for place in places(self._table, name, shape)
        ]

    def find(self, names: Sequence[str], shape: tuple[int, ...]) -> Place | None:
        """A tied parameter has several names. A file may hold any of its copies, or all. None is for one left out."""
        spelt = [self.spellings(name, shape) for name in names]
        if not any(spelt):
            raise CheckpointError(f"the family's table has no entry for the parameter {names[0]}")
        found = [place for each in spelt for place in [p for p in each if p.tensor in self._present][:1]]
        first, *copies = found or next(filter(None, spelt))[:1]
        if not found and first.form.optional:
            return None
        if (stored := self._checkpoint.shape(first.tensor)) != first.stored_shape:
            raise CheckpointError(
                f"the tensor {first.tensor} has shape {stored}, but the config needs {first.stored_shape}"
            )
        for copy in copies:
            if not np.array_equal(self._checkpoint.tensor(first.tensor), self._checkpoint.tensor(copy.tensor)):
                raise UnsupportedModelError(
                    f"tie_word_embeddings is true, but {copy.tensor} differs from {first.tensor}; set it to false"
                )
        self.used.update(place.tensor for place in found)
        return first


def fill(
    checkpoint: Checkpoint,
    network: Module,
    table: Table,
    prefixes: Sequence[str],
    unused: str,
    backend: Backend,
    dtype: str,
) -> None:
    """Give each parameter its tensor, freeze it, and move `network` to `backend`. The arguments are those of `Plan`."""
    finder, names = Finder(checkpoint, table, prefixes), defaultdict[Parameter, list[str]](list)
    for name, module, value in list(named_weights(network)):
        if isinstance(value, Parameter):
            names[value].append(name)
        elif place := finder.find([name], value.shape):
            setattr(module, name.rpartition(".")[2], place.cut(checkpoint.tensor(place.tensor)))
    by_tensor = defaultdict[str, list[tuple[Parameter, Place]]](list)  # so that a fused tensor is read once
    for parameter, spellings in names.items():
        if place := finder.find(spellings, parameter.stored.shape):
            by_tensor[place.tensor].append((parameter, place))
    if extra := [n for n in checkpoint.tensor_names if n not in finder.used and not re.fullmatch(unused, n)]:
        raise CheckpointError(f"the config has no use for {len(extra)} of the tensors, such as {', '.join(extra[:3])}")
    slabs, slabs_16 = _Slabs(np.dtype(np.float64 if dtype == "float64" else np.float32)), _Slabs(np.dtype("<u2"))
    with progress("loading weights", len(by_tensor), unit="tensors") as step:
        for name, parts in by_tensor.items():
            shard, tensor = checkpoint.shard(name), checkpoint.stored(name)
            for parameter, place in parts:
                stored = place.cut(tensor)
                kind = _16_BIT.get(stored.dtype) if stored.ndim == 2 and stored.size >= _MIN_16_BIT else None
                if kind and dtype == "float32" and backend.takes_narrow(kind):
                    mapped = shard.mapped(name) if isinstance(shard, TensorFile) else None
                    bits = (stored if mapped is None else place.cut(mapped)).view(np.uint16)
                    in_place = mapped is not None and bits.flags.c_contiguous
                    parameter.data = NarrowWeight(bits if in_place else slabs_16.copy(bits), kind)
                else:
                    parameter.data = backend.from_numpy(slabs.copy(stored), dtype)
            step()
    network.to(backend, dtype).set_requires_grad(False)
    network.set_training(False)
