"""A side of a diff: a backend and a dtype, and how a module gets there."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._checks import float_dtype
from headwise._devices import get_backend
from headwise._errors import ConfigError
from headwise._modules.layer import SequenceLayer
from headwise._modules.module import Module
from headwise._modules.multi_head import MultiHeadAttention
from headwise._parameter import Parameter
from headwise._transfer import to_numpy
from headwise.backend import Array, Backend

BY_PRECISION = ("bfloat16", "float16", "float32", "float64")
_MIN_SHARED = 1 << 18


def rounded(host: NDArray[Any], dtype: str) -> NDArray[Any]:
    """A copy of `host` that holds only values of `dtype`. bfloat16 is widened again, as backends take it."""
    if dtype != "bfloat16":
        return np.array(host, dtype, order="C")
    from ml_dtypes import bfloat16

    return np.array(host.astype(bfloat16), np.float32, order="C")


@dataclass(frozen=True)
class Side:
    backend: Backend
    dtype: str

    @staticmethod
    def of(given: object, dtype: str) -> "Side":
        """From "device", "device:dtype", a backend, or a pair of device and dtype. `dtype` is the default."""
        device = given
        if isinstance(given, tuple) and len(given) == 2:
            device, dtype = given
        elif isinstance(given, str) and (parts := given.rpartition(":"))[2].strip().lower() in BY_PRECISION:
            device, _, dtype = parts
        if not isinstance(device, str | Backend) or device == "":
            raise ConfigError(
                "a side must be a device with an optional dtype, such as 'numpy' or 'torch:cuda:bfloat16', "
                f"or a trace, whose name ends in .safetensors; got {given!r}"
            )
        backend = get_backend(device)
        return Side(backend, float_dtype(dtype, backend))

    @property
    def label(self) -> str:
        return f"{self.backend.name}:{self.dtype}"

    def take(self, host: NDArray[Any], precision: str) -> Array:
        """`host` on this side, after rounding to `precision`. It shares no memory, so no kernel can spoil `host`."""
        return self.backend.from_numpy(rounded(host, precision), self.dtype)

    def _weight(self, host: NDArray[Any], precision: str) -> Array:
        """`take`, but a large weight that needs no rounding is shared read-only, so that a model is not held twice."""
        if host.size < _MIN_SHARED or not host.dtype.name == precision == self.dtype or not host.flags.c_contiguous:
            return self.take(host, precision)
        (view := host.view()).flags.writeable = False
        return self.backend.from_numpy(view, self.dtype)

    def twin(self, module: Module, precision: str) -> Module:
        """A copy of `module` on this side, with its weights rounded to `precision`, and with no past."""
        copies: dict[int, Any] = {
            id(p): Parameter(self._weight(host_array(module.backend, p.data), precision), None, p.requires_grad)
            for p in module.parameters()
        }
        # A plain deep copy would take records and caches along, which may be large or refuse to be copied.
        parts = [copies.setdefault(id(part), copy.copy(part)) for _, part in module.named_modules()]
        for part in parts:
            part._forget()
            part.__dict__ = copy.deepcopy(vars(part), copies)
            part._backend, part._dtype = self.backend, self.dtype
            if isinstance(part, SequenceLayer):
                part.use_cache = False
            if isinstance(part, MultiHeadAttention):
                part.seed_dropout(0)  # so that both sides drop the same weights
        twin: Module = copies[id(module)]
        return twin


def host_array(backend: Backend, array: object) -> NDArray[Any]:
    """`to_numpy`, which also reads the arrays of a backend that is not registered."""
    return to_numpy(backend.to_numpy(array) if backend.owns(array) else array)
