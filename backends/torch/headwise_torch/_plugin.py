"""The entry point. It does not import torch."""

import sys

from headwise import Backend, BackendUnavailableError
from headwise.plugins import BackendInfo, hookimpl


def _create(option: str) -> Backend:
    from headwise_torch._backend import TorchBackend

    return TorchBackend(option or "cpu")


def _locate(array: object) -> str | None:
    torch = sys.modules.get("torch")
    return str(array.device) if torch is not None and isinstance(array, torch.Tensor) else None


def _find_gpu(kind: str, index: int) -> str:
    import torch

    built_for = "hip" if torch.version.hip else "cuda" if torch.version.cuda else "the CPU"
    if built_for != kind:
        raise BackendUnavailableError(
            f"torch {torch.__version__} is built for {built_for}; install a {kind} build from pytorch.org"
        )
    return f"cuda:{index}"  # torch calls ROCm's GPUs "cuda" too


@hookimpl
def headwise_backends() -> list[BackendInfo]:
    return [
        BackendInfo(
            name="torch", create=_create, contract=1, version="0.3.0", locate=_locate, find_gpu=_find_gpu, gpu_rank=20
        )
    ]
