"""One GPU: its arrays, and the launch of a kernel on it."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from headwise import BackendUnavailableError, HeadwiseError
from headwise.backend import Array, TiledBackend
from headwise_cupy._arguments import pack
from headwise_cupy._namespace import BFLOAT16, xp
from headwise_cupy._programs import PROGRAMS, THREADS, Program

_DLPACK_GPUS = (2, 10)  # kDLCUDA, kDLROCM


class Gpu(TiledBackend):
    """Work goes to CuPy's current stream of this GPU, and nothing waits for it but a copy to the host."""

    xp = xp
    dtypes = ("float32", "float64", "float16", "bfloat16")
    tile_rows, tile_scores = 1024, 1 << 26  # few, large launches
    _most_blocks = 1 << 23  # in one launch: ROCm counts a launch's threads in 32 bits

    def __init__(self, index: int, *, tensor_cores: bool) -> None:
        self.device = _working_device(index)
        self._is_ampere = not cupy.cuda.runtime.is_hip and int(self.device.compute_capability) >= 80  # or later
        if tensor_cores and not self._is_ampere:
            found = "a ROCm GPU" if cupy.cuda.runtime.is_hip else f"sm_{self.device.compute_capability}"
            raise BackendUnavailableError(f"the tensor-core path needs an NVIDIA GPU of sm_80 or later, got {found}")
        self._tensor_cores = tensor_cores
        self.name = "cupy" + (f":{index}" if index else "") + (":tensor-cores" if tensor_cores else "")
        self._guard = _Guard(index)

    def guard(self) -> AbstractContextManager[object]:
        return self._guard

    # Arrays

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray) and array.device.id == self.device.id

    def adopt(self, array: Any) -> Array | None:
        if isinstance(array, cupy.ndarray) or not hasattr(array, "__dlpack_device__"):
            return None
        kind, index = array.__dlpack_device__()
        if kind not in _DLPACK_GPUS or index != self.device.id:
            return None
        with self._guard:  # torch exports nothing that its autograd tracks
            return cupy.from_dlpack(array.detach() if getattr(array, "requires_grad", False) else array)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with self._guard:
            host: NDArray[Any] = array.get()
        return host.astype(np.float32) if host.dtype == BFLOAT16 else host

    def from_numpy(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        with self._guard:
            return cupy.asarray(array, dtype=self.dtype(dtype or array.dtype.name))

    def detach(self, array: Array) -> Array:
        with self._guard:  # every pass starts here
            return array

    def synchronize(self) -> None:
        self.device.synchronize()

    def free_memory(self) -> int:
        with self._guard:
            return int(self.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def cast(self, array: Array, dtype: Any) -> Array:
        with self._guard:
            return array.astype(dtype, copy=False)

    def copy(self, array: Array) -> Array:
        with self._guard:
            return array.copy()

    def zeros(self, shape: Sequence[int], dtype: Any) -> Array:
        with self._guard:
            return cupy.zeros(tuple(shape), dtype)

    def arange(self, start: int, stop: int) -> Array:
        with self._guard:
            return cupy.arange(start, stop, dtype=np.int64)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        cupy.copyto(array, value, where=where)

    def _empty(self, shape: Sequence[int], dtype: Any) -> Array:
        with self._guard:
            return cupy.empty(tuple(shape), dtype)

    # Kernels

    def _real(self, array: Array) -> str:
        """The dtype in which to compute on `array`."""
        return "float64" if array.dtype == np.float64 else "float32"

    def _launch(self, program: Program, kernel: str, blocks: int, *arguments: object) -> None:
        """Run `kernel(first_block, *arguments)`. See _arguments.py for what these may be."""
        with self._guard:
            function = _function(program, kernel, self.device.id)
            readable = self._readable(arguments, program.real == "float64")  # held until the launch is queued
            values = [_by_value(pack(argument)) for argument in readable]
            for first in range(0, blocks, self._most_blocks):
                function((min(blocks - first, self._most_blocks),), (THREADS,), (np.int64(first), *values))

    def _readable(self, argument: Any, wide: bool) -> Any:
        """A float64 program reads no other float, and a float32 program no float64."""
        if isinstance(argument, tuple):
            return tuple(self._readable(each, wide) for each in argument)
        if isinstance(argument, cupy.ndarray) and argument.dtype.char in ("eEf" if wide else "d"):
            return argument.astype(np.float64 if wide else np.float32)
        return argument


def blocks_for(count: int, per_block: int) -> int:
    return -(-count // per_block)


def rows_of(array: Array) -> int:
    return math.prod(array.shape[:-1])


def _by_value(packed: bytes) -> NDArray[Any]:
    """CuPy passes a host array of one element as the bytes that it holds."""
    return np.frombuffer(packed, f"V{len(packed)}")


@cache
def _function(program: Program, kernel: str, index: int) -> Any:
    """The kernel on the GPU `index`, which is current. CuPy keeps what it compiles on disk."""
    if program not in PROGRAMS:
        raise LookupError(f"{program} is not in the catalogue, so no test has compiled it")
    return cupy.RawModule(code=program.source(), options=("--std=c++17",)).get_function(kernel)


def _working_device(index: int) -> Any:
    runtime = cupy.cuda.runtime
    maker, toolkit = ("AMD", "ROCm") if runtime.is_hip else ("NVIDIA", "CUDA")
    try:
        count = runtime.getDeviceCount()
    except RuntimeError as error:
        raise BackendUnavailableError(
            f"CuPy {cupy.__version__} finds no {maker} GPU with a driver for its version of {toolkit} ({error})"
        ) from error
    if index >= count:
        raise BackendUnavailableError(f"there is no GPU {index}: CuPy finds {count}, numbered from 0")
    device = cupy.cuda.Device(index)
    try:
        with device:  # this needs the compiler, its headers and BLAS, which CuPy loads only when they are first used
            probe = cupy.zeros((2, 2), np.float32) + 1
            (probe @ probe).get()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise BackendUnavailableError(
            f"CuPy {cupy.__version__} cannot compute on GPU {index} ({type(error).__name__}: {cause}); it needs free "
            f"memory there, and {toolkit}'s compiler, headers and BLAS"
            + ("" if runtime.is_hip else ", which the CuPy wheel's extra [ctk] installs")
        ) from error
    return device


class _OutOfMemoryError(HeadwiseError, MemoryError):
    pass


class _Guard:
    """Makes a GPU current, and says what to try when its memory runs out.

    The GPU stays current afterwards. CuPy runs `a + b` on the current GPU wherever the operands are, so this is what
    keeps the arithmetic between two guarded calls in the right place.
    """

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        if cupy.cuda.runtime.getDevice() != self._index:
            cupy.cuda.runtime.setDevice(self._index)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, cupy.cuda.memory.OutOfMemoryError):
            raise _OutOfMemoryError(
                f"GPU {self._index} is full. {error} Try a smaller batch or a shorter input, dtype 'bfloat16', "
                "hw.inference() where no reverse pass follows, or recompute=True for an explanation. If torch shares "
                "the GPU, torch.cuda.empty_cache() frees what it has set aside."
            ) from error
