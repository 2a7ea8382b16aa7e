"""Compiles a program for the shim, and launches its kernels."""

import ctypes
import hashlib
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

SHIM = Path(__file__).parent / "shim"
# _FORTIFY_SOURCE refuses a longjmp to another stack.
_FLAGS = ["-std=c++17", "-fPIC", "-march=native", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
_HOOKS = ["-fsanitize=thread,alignment,bounds", "--param=tsan-instrument-func-entry-exit=0"]


class KernelFaultError(Exception):
    """The shim saw a kernel do what a GPU does not allow."""


class Shim:
    def __init__(self, folder):
        self._folder, self._libraries, self._building = folder, {}, threading.Lock()
        self._runtime_path = folder / "runtime.so"
        _gpp("-O2", "-shared", SHIM / "runtime.cpp", "-o", self._runtime_path)
        self._launch = ctypes.PyDLL(str(self._runtime_path)).shim_launch  # it holds the GIL: one launch at a time
        self._launch.restype = ctypes.c_char_p

    def kernel(self, source, name):
        with self._building:
            if source not in self._libraries:
                self._libraries[source] = self._build(source)
        return ctypes.c_char.in_dll(self._libraries[source], f"shim_kernel_{name}")

    def launch(self, kernel, blocks, threads, warp, values, bounds):
        """`values` are NumPy scalars or arrays that hold the arguments' bytes. `bounds` are those of the arrays."""
        copies = [np.frombuffer(value.tobytes(), np.int64).copy() for value in values]
        addresses = np.array([copy.ctypes.data for copy in copies], np.uintp)
        sizes, ends = np.array([copy.nbytes for copy in copies], np.uintp), np.array(bounds, np.uintp)
        arguments = (addresses.ctypes, sizes.ctypes, len(copies), ends.ctypes, len(ends))
        if fault := self._launch(ctypes.byref(kernel), blocks, threads, warp, *arguments):
            raise KernelFaultError(fault.decode())

    def _build(self, source):
        stem = self._folder / hashlib.sha256(source.encode()).hexdigest()[:16]
        exports = "".join(f"EXPORT({name})\n" for name in kernel_names(source))
        stem.with_suffix(".cpp").write_text(f"{source}\n{exports}", encoding="utf-8")
        _gpp("-O2", *_HOOKS, "-include", SHIM / "device.h", "-c", f"{stem}.cpp", "-o", f"{stem}.o")
        _gpp("-shared", "-Wl,-Bsymbolic", f"{stem}.o", self._runtime_path, "-o", f"{stem}.so")  # not the sanitizers'
        return ctypes.CDLL(f"{stem}.so")


def kernel_names(source):
    return re.findall(r"^KERNEL (\w+)\(", source, re.MULTILINE)


def _gpp(*arguments):
    done = subprocess.run(["g++", *_FLAGS, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
