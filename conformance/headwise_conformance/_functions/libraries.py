"""What the array libraries differ in: how to differentiate a function, and JAX's arrays, which need no plugin here."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

import headwise as hw
from headwise._internal.services import Device
from headwise.backend import Array, Backend
from headwise_conformance._trial import Host, NoGradientError

Pullback = Callable[[Array], Sequence[Array]]


def library_of(device: Device) -> Backend:
    """The backend that holds a function's arrays. A plugin called "jax" wins over the one here."""
    try:
        return hw.get_backend(device)
    except hw.BackendUnavailableError:
        if not isinstance(device, str) or device.strip().lower() != "jax":
            raise
    return _Jax()


def vjp(function: Callable[..., Array], arrays: Sequence[Array]) -> tuple[Array, Pullback]:
    """The output, and a function from its gradient to those of `arrays`."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(arrays[0]).__mro__}
    if "torch" in libraries:
        return _torch_vjp(function, arrays)
    if libraries & {"jax", "jaxlib"}:
        result: tuple[Array, Pullback] = import_module("jax").vjp(function, *arrays)
        return result
    raise NoGradientError("this array library has no automatic differentiation")


def _torch_vjp(function: Callable[..., Array], arrays: Sequence[Array]) -> tuple[Array, Pullback]:
    """`torch.func.vjp` would refuse most custom kernels."""
    torch, leaves = import_module("torch"), [x.detach().requires_grad_() for x in arrays]
    with torch.enable_grad():
        out = function(*leaves)
    if not out.requires_grad:
        raise NoGradientError("the output does not require grad")

    def pullback(grad: Array) -> Sequence[Array]:
        grads: Sequence[Array] = torch.autograd.grad(out, leaves, grad, retain_graph=True, materialize_grads=True)
        return grads

    return out.detach(), pullback


class _Jax(Backend):
    name, mutable = "jax", False

    def __init__(self) -> None:
        try:
            self._jax = import_module("jax")
        except ImportError as error:
            raise hw.BackendUnavailableError(f"the device 'jax' needs `pip install jax`: {error}") from error
        self.xp, has_64_bits = self._jax.numpy, self._jax.config.jax_enable_x64
        self.dtypes = ("float32", "float16", "bfloat16", *["float64"] * has_64_bits)

    def dtype(self, name: str) -> Any:
        return self._jax.dtypes.canonicalize_dtype(getattr(self.xp, name))

    def arange(self, start: int, stop: int) -> Array:
        return self.from_numpy(np.arange(start, stop))

    def owns(self, array: object) -> bool:
        return isinstance(array, self._jax.Array)

    def to_numpy(self, array: Array) -> Host:
        host = np.asarray(array)
        return host.astype(np.float32) if host.dtype.name == "bfloat16" else host
