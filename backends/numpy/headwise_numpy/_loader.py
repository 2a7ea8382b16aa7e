"""Loads the compiled kernels, as functions of NumPy arrays that run without the GIL.

Importing Numba and reading its cache takes over a second. So Numba runs once, in a process of its own, and leaves plain
machine code on disk, which later processes load in a few hundredths of a second. Nothing waits for that process: until
it is done, or if it fails, there are no kernels, and NumPy does their work.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from headwise_numpy import _cache

WRONG_ARRAY = 100  # the status of a kernel that refuses an argument, less that argument's index
_NUMBERS = {"int64": ctypes.c_int64, "bool": ctypes.c_bool, "float32": ctypes.c_float, "float64": ctypes.c_double}
_NOTICE = "Compiling headwise's kernels in the background, once. Until that is done, it runs more slowly."


class Loader:
    def __init__(self) -> None:
        self._kernels: Any = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child has no thread that waits for the compiler

    def _reset(self) -> None:
        self._lock, self._has_looked = threading.Lock(), False
        self._waiter: threading.Thread | None = None

    def kernels(self) -> Any:
        """A namespace with the kernels and public integers of each module of `_compiled`; or for now None."""
        if not self._has_looked:
            with self._lock:
                if not self._has_looked:
                    self._or_warn(self._look)
                    self._has_looked = True
        return self._kernels

    def wait(self) -> Any:
        """`kernels()`, once it is settled whether there are any."""
        if self.kernels() is None and self._waiter is not None:
            self._waiter.join()
        return self._kernels

    def _look(self) -> None:
        if self._kernels is not None:
            return
        if (content := _cache.read(_cache.file_name())) is not None:
            self._kernels = load(content)
            return
        output, errors = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115 (the waiter closes them)
        compiler = _start_compiler(output, errors)

        def collect() -> None:
            with output, errors:
                status = compiler.wait()
                output.seek(0), errors.seek(0)
                if status:
                    raise RuntimeError(errors.read().decode(errors="replace").strip()[-2000:] or f"status {status}")
                printed = output.read()
            self._kernels = load(printed[printed.index(b'{"constants"') :])  # a site's start-up file may have printed

        waiter = threading.Thread(target=self._or_warn, args=(collect,), name="headwise compiler", daemon=True)
        waiter.start()
        self._waiter = waiter

    def _or_warn(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            warnings.warn(f"the NumPy backend has no compiled kernels, so it is slower: {error}", stacklevel=1)


def _start_compiler(output: IO[bytes], errors: IO[bytes]) -> subprocess.Popen[bytes]:
    """It has a session of its own, so that it goes on after a short command has ended."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        raise RuntimeError(f"compiling them needs a Python interpreter, and {sys.executable!r} is an application")
    if sys.stderr is not None:
        print(_NOTICE, file=sys.stderr, flush=True)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "headwise_numpy", "--print"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=errors,
        start_new_session=True,
    )


def load(content: bytes) -> SimpleNamespace:
    """From what `_compiled.build` gives."""
    from llvmlite import binding

    line, _, code = content.partition(b"\n")
    listing, modules = json.loads(line), defaultdict[str, SimpleNamespace](SimpleNamespace)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    offer_core = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    for name, function in (("yield", offer_core), ("is_subtype", ctypes.pythonapi.PyType_IsSubtype)):
        binding.add_symbol(f"headwise_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    binding.add_symbol("headwise_ndarray", id(np.ndarray))
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()

    kernels = {key: _callable(key, engine.get_function_address(key), of) for key, of in listing["arguments"].items()}
    engine.detach()  # the code stays for as long as the process, since other threads may be in it to the end
    for key, value in (listing["constants"] | kernels).items():
        module, _, member = key.partition(".")
        setattr(modules[module], member, value)
    return SimpleNamespace(**modules)


def _callable(name: str, address: int, kinds: list[str]) -> Callable[..., None]:
    taken: list[Any] = [_NUMBERS.get(kind, ctypes.py_object) for kind in kinds]
    native = ctypes.CFUNCTYPE(ctypes.c_int32, *taken)(address)

    def call(*arguments: Any) -> None:
        if (status := native(*arguments)) >= WRONG_ARRAY:
            index = status - WRONG_ARRAY
            raise TypeError(f"argument {index} of the kernel {name} must be a NumPy array that fits {kinds[index]}")
        if status > 0:
            raise MemoryError(f"the kernel {name} could not allocate its scratch arrays")

    return call


LOADER = Loader()
