"""An emulated GPU: torch's `meta` device, with real values. It counts uploads and downloads."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = "torch:meta"
_aten = torch.ops.aten
_WAITS = (_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten.equal)


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real: torch.Tensor) -> Any:
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, real.shape, dtype=real.dtype, device="meta", **layout)
        wrapper.real_values = real
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("the emulated GPU's tensors work only inside emulated_gpu()")

    def numpy(self, *, force: bool = False) -> Any:
        return self.cpu().numpy(force=force)


class Bus(TorchDispatchMode):
    """`transfers` counts uploads and downloads by the function of headwise that asked for them."""

    def __init__(self) -> None:
        super().__init__()
        self.transfers = Counter[tuple[str, str]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = any(isinstance(x, _OnDevice) for x in tensors)
        target = kwargs.get("device")
        to_device = on_device if target is None else torch.device(target).type == "meta"
        if not (on_device or to_device):
            return func(*args, **kwargs)
        if func.overloadpacket in _WAITS or (func is _aten._to_copy.default and on_device != to_device):
            self._count("upload" if not on_device else "download")
        elif any(x.ndim and not isinstance(x, _OnDevice) for x in tensors):
            raise RuntimeError(f"{func} got a tensor on the host beside one on the device")
        real_args, real_kwargs = tree_map_only(_OnDevice, lambda x: x.real_values, (args, kwargs))
        result = func(*real_args, **real_kwargs | ({} if target is None else {"device": "cpu"}))
        if not to_device:
            return result
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, _OnDevice, result))

    def _count(self, direction: str) -> None:
        frames = (frame.f_code for frame, _ in traceback.walk_stack(None) if "headwise" in frame.f_globals["__name__"])
        code = next((each for each in frames if each.co_name not in ("from_numpy", "to_numpy")), None)
        self.transfers[direction, "" if code is None else code.co_qualname] += 1


@contextmanager
def emulated_gpu() -> Iterator[Bus]:
    """Within the block, `device=DEVICE` works, and has a fused attention kernel for every call."""
    from headwise_torch import _backend, _sdpa

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(_sdpa, "_has_kernel", return_value=True))
        stack.enter_context(mock.patch.object(_sdpa, "_packed", torch.Tensor.contiguous))  # it has no addresses
        stack.enter_context(mock.patch.multiple(_backend.TorchBackend, synchronize=id, free_memory=lambda _: 1 << 36))
        yield stack.enter_context(Bus())
