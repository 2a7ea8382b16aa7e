"""The torch backend."""

from contextlib import AbstractContextManager
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from headwise import BackendUnavailableError
from headwise.backend import Array, AttentionCall, AttentionSignals, TiledBackend
from headwise_torch import _sdpa

_DLPACK_GPUS = (2, 10)  # kDLCUDA, kDLROCM


class TorchBackend(TiledBackend):
    """Fused SDPA wherever torch has a fused kernel for the call, and the shared tiled code elsewhere."""

    xp = array_api_compat.torch

    def __init__(self, device: str = "cpu") -> None:
        try:
            probe = torch.zeros(1, device=device)
            probe.cpu()
        except (AssertionError, ImportError, RuntimeError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise BackendUnavailableError(
                f"torch {torch.__version__} cannot use {device!r} ({cause}); pytorch.org has the builds for each device"
            ) from error
        self.device = probe.device
        self.name = "torch" if self.device.type == "cpu" else f"torch:{self.device}"
        self.dtypes = ("float32", *(() if self.device.type == "mps" else ("float64",)), "float16", "bfloat16")
        if self.device.type != "cpu":  # few, large launches
            self.tile_rows, self.tile_scores = 1024, 1 << 26

    # Arrays

    def owns(self, array: object) -> bool:
        return isinstance(array, torch.Tensor) and array.device == self.device

    def to_numpy(self, array: Array) -> NDArray[Any]:
        host: NDArray[Any] = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
        return host

    def from_numpy(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        if not array.flags.writeable or not array.dtype.isnative or any(stride < 0 for stride in array.strides):
            array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")  # torch can share none of these
        return torch.from_numpy(array).to(dtype=self.dtype(dtype or array.dtype.name)).to(self.device)

    def detach(self, array: Array) -> Array:
        return array.detach() if array.requires_grad else array

    def guard(self) -> AbstractContextManager[object]:
        """A module's dtype holds under autocast too."""
        kind = self.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return super().guard()

    def adopt(self, array: object) -> Array | None:
        if self.device.type != "cuda" or isinstance(array, torch.Tensor) or not hasattr(array, "__dlpack_device__"):
            return None
        kind, index = array.__dlpack_device__()
        return torch.from_dlpack(array) if kind in _DLPACK_GPUS and index == self.device.index else None

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def copy(self, array: Array) -> Array:
        return array.clone()

    def erf(self, x: Array) -> Array:
        return torch.erf(x)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        array.masked_fill_(where, value)

    # Kernels

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        return functional.linear(x, weight, bias)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        return grad @ weight.to(grad.dtype)

    def linear_weight_backward(self, grad: Array, x: Array) -> Array:
        return grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        return _sdpa.forward(self, call, keep) or super().attention(call, keep)

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        if saved is not None and grad.dtype == out.dtype:
            return _sdpa.backward(self, grad, call, saved)
        return super().attention_backward(grad, call, out, saved, want_bias)
