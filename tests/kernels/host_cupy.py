"""Puts the CPU under the installed CuPy, so that the whole backend runs as it is, with its kernels on the shim.

NumPy does the arithmetic. The rest is kept as CuPy has it: which functions and methods exist, their signatures, the
result dtype of every ufunc, the current device, and what it refuses. It stands for no real GPU.
"""

import inspect
import math
import sys
from collections import Counter, defaultdict
from functools import cache, wraps
from threading import get_ident
from types import SimpleNamespace

import cupy
import numpy as np
from cupy._core._scalar import CScalar
from cupy._sorting.search import _where_ufunc

_REAL_ARRAY = cupy.ndarray
_UFUNCS = {getattr(np, n): u for n, u in vars(cupy).items() if isinstance(u, cupy.ufunc) and hasattr(np, n)}
_UPLOADS = ("array", "asarray")
_WAITING = ("nonzero", "unique", "flatnonzero", "argwhere")  # the size of the result has to reach the host


class Machine:
    """The state of the pretended machine.

    Attributes:
        edit: changes a program's source before it is compiled.
        launches: how often each kernel has run.
        downloads: the number of copies to the host.
    """

    def __init__(self, shim):
        self.shim, self.warp, self.gpus, self.current, self.capability = shim, 32, 2, 0, "90"
        self.edit, self.most_bytes = str, math.inf
        self.launches, self.downloads = Counter(), 0
        self.bounds, self.launching, self.stack = defaultdict(list), {}, []  # the first two are by thread


machine = None


class Device:
    def __init__(self, device=None):
        self.id = machine.current if device is None else int(device)

    compute_capability = property(lambda self: machine.capability)

    mem_info = (1 << 33, 1 << 34)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        machine.stack.append(machine.current)
        machine.current = self.id

    def __exit__(self, *_):
        machine.current = machine.stack.pop()

    def synchronize(self):
        pass


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """No subclass of NumPy's array, so that nothing can take it for host data."""

    def __init__(self, host, device):
        self.host, self.device = host, device

    def __getattr__(self, name):
        getattr(_REAL_ARRAY, name)
        found = getattr(self.host, name)
        if name in ("item", "tolist"):
            return getattr(self.get(), name)
        if callable(found):
            return lambda *args, **kwargs: _call(getattr(np.ndarray, name), (self, *args), kwargs)
        return Array(found, self.device) if isinstance(found, np.ndarray) else found

    @property
    def data(self):
        """Whoever asks for the address is about to give it to a kernel, which may then touch this array."""
        machine.bounds[get_ident()].append(np.lib.array_utils.byte_bounds(_unwrap(self)))
        return SimpleNamespace(ptr=self.host.ctypes.data)

    def get(self):
        machine.downloads += 1
        return self.host.copy()

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        assert method == "__call__"
        if ufunc is np.matmul:
            return _matmul(*operands, **options)
        return _call(_typed(ufunc, _UFUNCS[ufunc]), operands, options)

    def __getitem__(self, index):
        return Array(self.host[_index(index)], self.device)

    def __setitem__(self, index, value):
        _unwrap(self)[_index(index)] = _unwrap(value)

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __deepcopy__(self, memo):
        return Array(self.host.copy(), self.device)

    __hash__ = None


def _index(index):
    """It always gives an array, never a scalar. A boolean index has its count read back, so it counts as a copy."""
    parts = index if isinstance(index, tuple) else (index,)
    machine.downloads += any(isinstance(part, Array) and part.dtype == bool for part in parts)
    plain = tuple(_unwrap(part) if isinstance(part, Array) else part for part in parts)
    return plain if any(part is ... for part in plain) else (*plain, ...)


def _unwrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(value, Array):
        return value
    if value.device.id != machine.current:
        raise ValueError(f"the array is on GPU {value.device.id}, but the current one is {machine.current}")
    return value.host


def _wrap(result, given=()):
    if isinstance(result, list | tuple):
        return type(result)(map(_wrap, result))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if result.nbytes > machine.most_bytes:
        raise cupy.cuda.memory.OutOfMemoryError(result.nbytes, 0)
    same = (each for each in given if isinstance(each, Array) and each.host is result)
    return next(same, Array(np.asarray(result), Device()))


def _call(function, args, kwargs):
    with np.errstate(all="ignore"):
        return _wrap(function(*_unwrap(args), **{name: _unwrap(value) for name, value in kwargs.items()}), args)


@cache
def _loop(ufunc, samples):
    loop = ufunc._ops.guess_routine(ufunc.name, {}, [CScalar(kind(1)) for kind in samples], None, None)
    return loop.in_types, loop.out_types[0]


def _typed(function, ufunc):
    """`function`, with the dtypes of the loop that CuPy's `ufunc` would choose."""

    def run(*operands, out=None):
        kinds = tuple(x.dtype.type if hasattr(x, "dtype") else type(x) for x in operands)
        inputs, output = _loop(ufunc, kinds)
        result = np.asarray(
            function(*(np.asarray(x, dtype) for x, dtype in zip(operands, inputs, strict=True))), output
        )
        if out is None:
            return result
        target = out[0] if isinstance(out, tuple) else out
        np.copyto(target, result)
        return target

    return run


def _matmul(a, b, out=None):
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype.name == "bfloat16" and max(a.ndim, b.ndim) > 2:
        raise TypeError("data type 'E' not understood")
    assert out is None
    wide = np.promote_types(dtype, np.float32)
    return _call(lambda x, y: (x.astype(wide) @ y.astype(wide)).astype(dtype, order="C"), (a, b), {})


def _empty(shape, dtype=float, order="C"):
    """NaN throughout, so that an element which no kernel writes shows."""
    array = np.empty(shape, dtype, order)
    array.reshape(-1, order="A").view(np.uint8)[:] = 0xFF
    return array


def _stand_in(name, real):
    special = {"where": _typed(np.where, _where_ufunc), "empty": _empty}
    function = _typed(getattr(np, name), real) if isinstance(real, cupy.ufunc) else special.get(name, getattr(np, name))
    signature = inspect.signature(real) if inspect.isfunction(real) else None

    @wraps(function)
    def stand_in(*args, **kwargs):
        if signature is not None:
            signature.bind(*args, **kwargs)
        machine.downloads += name in _WAITING
        if name in _UPLOADS and not isinstance(args[0], Array):
            return _wrap(np.array(*args, **kwargs | {"order": "C", "copy": True}))
        return _matmul(*args, **kwargs) if name == "matmul" else _call(function, args, kwargs)

    return stand_in


class RawModule:
    def __init__(self, *, code, options):
        assert options == ("--std=c++17",), "the compile checks use these options"
        self._code, self._device = code, machine.current

    def get_function(self, name):
        def launch(grid, block, args):
            assert machine.current == self._device, "a module is loaded on one GPU"
            assert all(isinstance(arg, np.generic | np.ndarray) and arg.size == 1 for arg in args)
            assert len(grid) == len(block) == 1
            assert 0 < grid[0] * block[0] < 1 << 32
            machine.launches[name] += 1
            if args[0] == 0:  # later slices of a launch have the same arrays
                machine.launching[get_ident()] = machine.bounds.pop(get_ident(), [])
            kernel = machine.shim.kernel(machine.edit(self._code), name)
            machine.shim.launch(kernel, grid[0], block[0], machine.warp, args, machine.launching[get_ident()])

        return launch


def install(patch, shim):
    """Change CuPy through a `pytest.MonkeyPatch`, and return the `Machine`."""
    patch.setattr(sys.modules[__name__], "machine", Machine(shim))
    for name, real in list(vars(cupy).items()):
        is_function = callable(real) and not isinstance(real, type) and not name.startswith("_")
        if is_function and callable(vars(np).get(name)) and real is not vars(np)[name]:
            patch.setattr(cupy, name, _stand_in(name, real))
    patch.setattr(cupy, "ndarray", Array)
    patch.setattr(cupy, "RawModule", RawModule)
    patch.setattr(cupy.cuda, "Device", Device)
    patch.setattr(cupy, "get_default_memory_pool", lambda: SimpleNamespace(free_bytes=lambda: 0))
    patch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: machine.gpus)
    patch.setattr(cupy.cuda.runtime, "getDevice", lambda: machine.current)
    patch.setattr(cupy.cuda.runtime, "setDevice", lambda index: setattr(machine, "current", index))
    return machine
