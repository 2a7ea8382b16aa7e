"""NVRTC and hiprtc, called with the options that CuPy gives them. Neither needs a GPU."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple


class CompileError(Exception):
    pass


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int  # an array that could not be kept in registers


def nvrtc_usage(source, architecture):
    """Compile to machine code, and return the `Usage` of each kernel by name."""
    from cupy_backends.cuda.libs import nvrtc

    options = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space", f"-arch={architecture}"]
    program = nvrtc.createProgram(source, "program.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, "--ptxas-options=-v"])
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        log = nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        raise CompileError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)
    if "warning" in log:
        raise CompileError(log)
    usage = {}
    for report in log.split("Compiling entry function '")[1:]:
        registers, spilled, stack = (
            int(re.search(rf"(\d+) {what}", report)[1]) for what in ("registers", "bytes spill stores", "bytes stack")
        )
        usage[report.partition("'")[0]] = Usage(registers, spilled, stack)
    return usage


def find_hiprtc():
    """The library's path, or None. A HEADWISE_HIP_PREFIX that lacks it is an error, so that CI cannot skip quietly."""
    if prefix := os.environ.get("HEADWISE_HIP_PREFIX"):
        return (Path(prefix) / "lib" / "libhiprtc.so").resolve(strict=True)
    prefixes = filter(None, (os.environ.get("ROCM_HOME"), os.environ.get("ROCM_PATH"), "/opt/rocm"))
    return next((path for prefix in prefixes if (path := Path(prefix) / "lib" / "libhiprtc.so").exists()), None)


def hiprtc_code(library, source, architecture):
    """The code object."""
    hiprtc, program, size = ctypes.CDLL(str(library)), ctypes.c_void_p(), ctypes.c_size_t()
    options = [b"--std=c++17", b"-fcuda-flush-denormals-to-zero", f"--offload-arch={architecture}".encode()]

    def fetch(what):
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(hiprtc, f"hiprtcGet{what}")(program, buffer)
        return buffer.raw

    assert hiprtc.hiprtcCreateProgram(ctypes.byref(program), source.encode(), b"program.cu", 0, None, None) == 0
    try:
        if hiprtc.hiprtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            raise CompileError(fetch("ProgramLog").decode())
        return fetch("Code")
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))
