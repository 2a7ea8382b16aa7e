"""The compiled loops, as functions of NumPy arrays.

Importing Numba and reading its cache takes over a second. So Numba runs once, in a process of its own, and leaves plain
machine code on disk, which later processes load in a few hundredths of a second. Whether a call goes to a compiled
loop rests on its shapes alone, and so one call always gives one answer.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from headwise import BackendUnavailableError

MOST_LANES = 32  # a multiple of every processor's vector

_SOURCES = Path(__file__).with_name("_compiled")
# The modules that are compiled together.
_LIBRARIES = {
    "layers": ("linear", "norms", "gates", "rope"),
    "attention": ("attention",),
    "delta": ("delta",),
    "decoding": ("team", "token", "program"),
}
_NUMBERS = {"int64": ctypes.c_int64, "bool": ctypes.c_bool, "float32": ctypes.c_float, "float64": ctypes.c_double}
_SEAL = 4  # bytes
_loaded: dict[str, SimpleNamespace] = {}
_loading = threading.Lock()


def loops(module: str) -> Any:
    """The public compiled functions and integers of a module of `_compiled`. The functions run without the GIL."""
    if module not in _loaded:
        with _loading:
            if module not in _loaded:
                _loaded.update(_load(next(name for name, modules in _LIBRARIES.items() if module in modules)))
    return _loaded[module]


def _load(library: str) -> dict[str, SimpleNamespace]:
    from llvmlite import __version__, binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    processor = (
        f"{binding.get_process_triple()} {binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()}"
    )
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.py")))
    setting = f"{processor} {__version__} {object.__basicsize__}".encode()
    name = f"{library}-{zlib.crc32(sources):08x}-{zlib.crc32(setting):08x}.nbc"
    line, _, code = (_read(name) or _write(name, _compile(library))).partition(b"\n")

    system = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    binding.add_symbol("headwise_yield", ctypes.cast(system, ctypes.c_void_p).value)
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()

    listing, modules = json.loads(line), {module: SimpleNamespace() for module in _LIBRARIES[library]}
    functions = {key: _checked(key, engine.get_function_address(key), of) for key, of in listing["functions"].items()}
    engine.detach()  # the code stays for as long as the process, since other threads may be in it to the end
    for key, value in (listing["constants"] | functions).items():
        module, _, member = key.partition(".")
        setattr(modules[module], member, value)
    return modules


def _checked(name: str, address: int, kinds: list[Any]) -> Callable[..., None]:
    """Machine code trusts what it is given, so a wrong array must stop here."""
    taken: list[Any] = [_NUMBERS[kind] if isinstance(kind, str) else ctypes.py_object for kind in kinds]
    native = ctypes.CFUNCTYPE(ctypes.c_int32, *taken)(address)
    arrays = [(i, np.dtype(k[0]), k[1], k[2] == "C", k[3]) for i, k in enumerate(kinds) if not isinstance(k, str)]

    def call(*arguments: Any) -> None:
        for index, dtype, axes, contiguous, written in arrays:
            a = arguments[index]
            if not (isinstance(a, np.ndarray) and a.dtype == dtype and a.ndim == axes) or (
                (contiguous and not a.flags.c_contiguous) or (written and not a.flags.writeable)
            ):
                raise TypeError(f"argument {index} of the loop {name} must be an array of the kind {kinds[index]}")
        if native(*arguments) > 0:
            raise MemoryError(f"the loop {name} could not allocate its scratch arrays")

    return call


def _compile(library: str) -> bytes:
    if sys.stderr is not None:
        print(
            f"Compiling headwise's kernels for {library}. This takes some seconds, once.", file=sys.stderr, flush=True
        )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    variables |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}  # it optimises last
    command = [sys.executable, "-P", "-m", f"{__package__}._compiled", *_LIBRARIES[library]]
    result = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()[-2000:] or f"status {result.returncode}"
        raise BackendUnavailableError(f"Numba could not compile the kernels for {library}: {cause}")
    return result.stdout[result.stdout.index(b'{"constants"') :]  # a site's start-up file may have printed


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "headwise")]
    return [
        _SOURCES / "__pycache__",
        Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "headwise"),
    ]


def _read(name: str) -> bytes | None:
    """A file ends in its checksum, since one changed byte of machine code may crash or give wrong numbers."""
    for folder in _folders():
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if content[-_SEAL:] == _checksum(content[:-_SEAL]):
                return content[:-_SEAL]
    return None


def _write(name: str, content: bytes) -> bytes:
    """Into the first folder that takes it. If none does, the next process compiles it again."""
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as own:
                Path(own, name).write_bytes(content + _checksum(content))
                os.replace(Path(own, name), folder / name)
            break
    return content


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(_SEAL)  # from 1, or a file of four zeros would pass
