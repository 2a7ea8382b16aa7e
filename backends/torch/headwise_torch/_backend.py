"""The torch backend."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from headwise import BackendUnavailableError, UnsupportedRuleError
from headwise.backend import (
    Array,
    AttentionCall,
    AttentionSignals,
    KernelByKernel,
    RecordedStep,
    StepRunner,
    TiledBackend,
)
from headwise_torch import _dlpack, _matmul, _sdpa
from headwise_torch._modes import relevance_mode, strict_on
from headwise_torch._outside_autograd import is_marked, mark_if_untracked
from headwise_torch._step import TorchStep

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
_RATIOS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {  # f(x) / x
    "silu": torch.sigmoid,
    "gelu": lambda x: (x * -math.sqrt(0.5)).erfc_().mul_(0.5),
    "gelu_tanh": lambda x: torch.add(x, x.pow(3), alpha=0.044715).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_(),
}
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_DLPACK_GPUS = (2, 10)  # kDLCUDA, kDLROCM


class TorchBackend(TiledBackend):
    """Fused SDPA wherever torch has a fused kernel for the call, and the shared tiled code elsewhere."""

    xp = array_api_compat.torch
    attention_options = ("two_sided",)

    def __init__(self, device: str = "cpu") -> None:
        try:
            probe = torch.zeros(1, device=device)
            probe.cpu()
        except (AssertionError, ImportError, RuntimeError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise BackendUnavailableError(
                f"torch {torch.__version__} cannot use {device!r} ({cause}); pytorch.org has the builds for each device"
            ) from error
        self.device, self._zero = probe.device, probe[0]
        self._kind = self.device.type
        self.name = "torch" if self.device.type == "cpu" else f"torch:{self.device}"
        self.dtypes = ("float32", *(() if self.device.type == "mps" else ("float64",)), "float16", "bfloat16")
        if self.device.type != "cpu":  # few, large launches
            self.tile_rows, self.tile_scores = 1024, 1 << 26
            self.delta_chunk, self.delta_span, self.delta_elements = 64, 4096, 1 << 27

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
        if array.requires_grad and relevance_mode() is not None:
            raise UnsupportedRuleError(
                "a headwise module or function runs outside torch's operations, so headwise_torch.relevance cannot "
                "follow it; use its own propagate_relevance"
            )
        return array.detach() if array.requires_grad or is_marked(array) else array

    def hand_back(self, output: Array, inputs: Sequence[object], trainable: bool) -> Array:
        return mark_if_untracked(output, inputs, trainable)

    def draw_seed(self) -> int:
        return int(torch.randint(2**63 - 1, (), device="cpu"))

    def guard(self) -> AbstractContextManager[object]:
        """A module's dtype and precision hold whatever torch has been told, autocast included."""
        kind = self._kind
        if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(kind):
            return _without_autocast(kind)
        return strict_on(kind)

    def decoding(self, steps: int) -> AbstractContextManager[object]:
        return strict_on(self._kind)  # so that the switches are set once for a step, not once for each operation

    def replay(self, step: RecordedStep, steps: int) -> StepRunner:
        """A subclass may have kernels of its own, which `TorchStep` would pass by."""
        plain = type(self) is TorchBackend and all(weight.dtype == torch.float32 for weight in step.weights.values())
        return (TorchStep if plain and self.device.type == "cpu" else KernelByKernel)(self, step)

    def adopt(self, array: object) -> Array | None:
        if self.device.type != "cuda" or isinstance(array, torch.Tensor) or not hasattr(array, "__dlpack_device__"):
            return None
        kind, index = array.__dlpack_device__()
        return _dlpack.shared(array) if kind in _DLPACK_GPUS and index == self.device.index else None

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return super().free_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def copy(self, array: Array) -> Array:
        return array.clone()

    def widen(self, array: Array) -> Array:
        return array.float() if array.dtype in _HALF_DTYPES else array

    def write_rows(self, buffer: Array, start: int, rows: Array) -> Array:
        frozen = buffer.is_inference() and not torch.is_inference_mode_enabled()
        return super().write_rows(buffer.clone() if frozen else buffer, start, rows)

    def erf(self, x: Array) -> Array:
        return torch.erf(x)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        array.masked_fill_(where, value)

    # Kernels

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        with self.guard():  # a model's head is also run outside any operation
            return _matmul.linear(x, weight, bias)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        return _matmul.linear_backward(grad, weight)

    def linear_weight_backward(self, grad: Array, x: Array) -> Array:
        return grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])

    # torch promotes a 16-bit operand inside the kernel, so the elementwise kernels make no float32 copy of one.

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        if center:
            operands = (None if each is None else self.widen(each) for each in (weight, bias))
            y, _, inverse_std = torch.native_layer_norm(self.widen(x), weight.shape, *operands, eps)  # type: ignore[arg-type,call-arg]
            return y.to(x.dtype), inverse_std
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
        inverse_std = torch.rsub(length.square_(), eps, alpha=-1 / x.shape[-1]).rsqrt_()  # eps + the mean square
        unit = x * inverse_std
        if bias is None:
            return torch.mul(unit, weight, out=unit if unit.dtype == x.dtype else torch.empty_like(x)), inverse_std
        return unit.mul_(weight).add_(bias).to(x.dtype), inverse_std

    def norm_modified_backward(self, grad: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        signal = (grad * inverse_std).mul_(weight)
        return (signal.sub_(signal.mean(-1, keepdim=True)) if center else signal).to(grad.dtype)

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        return _rotate(x, cos, sin, interleaved, 1)

    def rope_backward(self, grad: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        if type(self).rope is not TorchBackend.rope:
            return super().rope_backward(grad, cos, sin, interleaved)
        return _rotate(grad, cos, sin, interleaved, -1)

    def activation(self, x: Array, kind: str) -> Array:
        return _ACTIVATIONS[kind](x) if kind in _ACTIVATIONS else super().activation(x, kind)

    def activation_backward(self, grad: Array, x: Array, kind: str, modified: bool) -> Array:
        if not modified or kind not in _RATIOS:
            return super().activation_backward(grad, x, kind, modified)
        return (grad * _RATIOS[kind](x)).to(grad.dtype)

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        return self.activation(gate, kind).mul_(up).to(up.dtype)

    def gated_activation_backward(
        self, grad: Array, gate: Array, up: Array, kind: str, modified: bool
    ) -> tuple[Array, Array]:
        if not modified or kind not in _RATIOS:
            return super().gated_activation_backward(grad, gate, up, kind, modified)
        half = torch.addcmul(self._zero, _RATIOS[kind](gate), grad, value=0.5)
        return (half * up).to(grad.dtype), half.mul_(gate).to(grad.dtype)

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        if call.is_decoding_step and self.device.type == "cpu" and call.q.dtype not in _HALF_DTYPES:
            return super().attention(call, keep)  # two plain products read the cache once for each group of heads
        return _sdpa.forward(self, call, keep) or super().attention(call, keep)

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        if saved is not None and (out.dtype in (grad.dtype, torch.bfloat16) or _sdpa.runs_in_float32(call)):
            return _sdpa.backward(self, grad, call, saved)
        return super().attention_backward(grad, call, out, saved, want_bias)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool, sign: int) -> torch.Tensor:
    """By the angles, or back by them if `sign` is -1."""
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    out = torch.empty_like(x)
    if 2 * pairs < x.shape[-1]:
        out[..., 2 * pairs :] = x[..., 2 * pairs :]
    source, target = (
        torch.unflatten(each[..., : 2 * pairs], -1, (pairs, 2) if interleaved else (2, pairs)) for each in (x, out)
    )
    scaled = torch.mul(source, cos.unsqueeze(axis), out=target if x.dtype == cos.dtype else None)
    for index, value in ((0, -sign), (1, sign)):
        own, other = scaled.select(axis, index), source.select(axis, 1 - index)
        torch.addcmul(own, other, sin, value=value, out=target.select(axis, index))
    return out


@contextmanager
def _without_autocast(kind: str) -> Iterator[None]:
    with strict_on(kind), torch.autocast(kind, enabled=False):
        yield
