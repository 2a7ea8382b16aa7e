"""Moves arrays between the host and the backends."""

import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._checks import dtype_name, float_dtype
from headwise._devices import Device, backend_of, get_backend
from headwise._errors import DTypeError, ShapeError
from headwise.backend import Array, Backend

_DLPACK_CPU = 1
_MAX_CONSTANTS = 16  # more than a network asks for in turn
_constants: dict[object, tuple[Array, NDArray[Any]]] = {}  # the least recently used comes first
_constants_lock = threading.Lock()


def to_numpy(a: Array) -> NDArray[Any]:
    """Any backend's array, or host data, as a NumPy array. bfloat16 widens to float32. It may share memory."""
    backend = None if isinstance(a, np.ndarray) else backend_of(a)
    try:
        host = _host_data(a) if backend is None else backend.to_numpy(a)
    except ValueError as error:
        raise ShapeError(f"the data must be rectangular: {error}") from None
    return host.astype(np.float32) if host.dtype.type.__name__ == "bfloat16" else host


def _host_data(a: Any) -> NDArray[Any]:
    if not hasattr(a, "__dlpack__"):
        return np.asarray(a)
    if hasattr(a, "__array__"):
        with suppress(TypeError):  # as CuPy's arrays raise
            return np.asarray(a)
    return np.from_dlpack(a) if a.__dlpack_device__()[0] == _DLPACK_CPU else np.from_dlpack(a, device="cpu")


def asarray(x: object, *, device: Device = None, dtype: str | None = None) -> Array:
    """Host data or any backend's array as a native array of `device`. It may share memory with `x`.

    Without `dtype`, an array keeps its dtype where the device has it. Other floats become float32.
    """
    backend = get_backend(device)
    name = None if dtype is None else dtype_name(dtype)
    if name not in (None, "bool", "int64"):
        name = float_dtype(dtype, backend)
    if (shared := backend.adopt(x)) is not None:
        x = shared
    if backend.owns(x) and not isinstance(x, np.ndarray):
        return x if name is None else backend.cast(x, backend.dtype(name))
    host = to_numpy(x)
    if host.dtype.kind not in "biuf":
        raise DTypeError(f"x must hold real numbers or booleans, got dtype {host.dtype}")
    if name is None and host.dtype.kind == "f":
        own = dtype_name(getattr(x, "dtype", "float32"))
        name = own if own in backend.dtypes else "float32"
    return backend.from_numpy(host, name)


def upload_constant(backend: Backend, array: NDArray[Any], dtype: str | None = None) -> Array:
    """For masks and indices, which each layer asks for again: the last few stay on the device. Never write to one."""
    key = (backend, dtype, array.dtype, array.shape, array.tobytes())
    with _constants_lock:
        native, host = (
            _constants.pop(key) if key in _constants else (backend.from_numpy(array.copy(), dtype), array.copy())
        )
        _constants[key] = native, host
        if len(_constants) > _MAX_CONSTANTS:
            del _constants[next(iter(_constants))]
    return native


def download_constant(backend: Backend, array: Array) -> NDArray[Any]:
    """As `to_numpy`, with no wait for the device if the array is one of `upload_constant`'s."""
    with _constants_lock:
        host = next((host for native, host in _constants.values() if native is array), None)
    return backend.to_numpy(array) if host is None else host
