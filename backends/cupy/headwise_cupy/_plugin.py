"""The entry point. It does not import CuPy."""

import re
import sys
from typing import Any

from headwise import Backend, BackendUnavailableError
from headwise.plugins import BackendInfo, hookimpl

_OPTION = re.compile(r"(?P<index>[0-9]{1,9})?(?P<tensor_cores>(?(index) *: *)tensor-cores)?")
_WHEELS = {
    "cuda": "`pip install 'cupy-cuda13x[ctk]'` for CUDA 13 or `pip install 'cupy-cuda12x[ctk]'` for CUDA 12",
    "hip": "`pip install cupy-rocm-7-0` for ROCm 7",
}


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        # CuPy's own report is a page long, and ends with the cause and a rule.
        cause = str(error).strip("=\n ").rpartition("\n")[2].strip()
        problem = "is not installed" if error.name == "cupy" else f"cannot be imported ({cause})"
        raise BackendUnavailableError(f"CuPy {problem}; use {', or '.join(_WHEELS.values())}") from error
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2])) < (14, 2):
        raise BackendUnavailableError(f"CuPy must be 14.2 or later, got {cupy.__version__}; upgrade it")
    return cupy


def _create(option: str) -> Backend:
    parsed = _OPTION.fullmatch(option)
    if parsed is None:
        raise BackendUnavailableError(
            f"'cupy' takes a GPU's index, 'tensor-cores', or both as in 'cupy:1:tensor-cores'; got {option!r}"
        )
    _cupy()
    from headwise_cupy._backend import CupyBackend

    return CupyBackend(int(parsed["index"] or 0), tensor_cores=bool(parsed["tensor_cores"]))


def _locate(array: object) -> str | None:
    cupy = sys.modules.get("cupy")
    return str(array.device.id) if cupy is not None and isinstance(array, cupy.ndarray) else None


def _find_gpu(kind: str, index: int) -> str:
    cupy = _cupy()
    built_for = "hip" if cupy.cuda.runtime.is_hip else "cuda"
    if built_for != kind:
        raise BackendUnavailableError(
            f"CuPy {cupy.__version__} is built for {built_for}; uninstall it, then use {_WHEELS[kind]}"
        )
    return str(index)


@hookimpl
def headwise_backends() -> list[BackendInfo]:
    # It ranks below torch until it has passed conformance on a GPU.
    return [
        BackendInfo(
            name="cupy", create=_create, contract=1, version="0.3.0", locate=_locate, find_gpu=_find_gpu, gpu_rank=10
        )
    ]
