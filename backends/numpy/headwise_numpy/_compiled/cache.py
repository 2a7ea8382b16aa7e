"""Compiles through Numba's cache, which by itself trusts whatever it finds.

An empty file there raises, and a changed byte of machine code may crash or give wrong numbers. So each file ends in a
checksum, past the point at which Numba stops reading, and one that does not match is compiled again.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

_SEAL = 4  # bytes


def load_or_compile(function: Callable[..., None], signature: Any, options: dict[str, Any]) -> Any:
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
        for path in _unsealed(dispatcher):
            path.unlink(missing_ok=True)
        dispatcher.compile(signature)
    except (OSError, RuntimeError):  # there is no folder to write to, or no room in it
        return numba.njit(signature, **options)(function)
    dispatcher.disable_compile()
    if dispatcher.stats.cache_misses:
        with suppress(OSError):  # the next process then compiles it again
            for path in _unsealed(dispatcher):
                seal = _checksum(path.read_bytes())
                with path.open("ab") as file:
                    file.write(seal)
    return dispatcher


def _unsealed(dispatcher: Any) -> list[Path]:
    """Among the function's index and code files."""
    name = f"{dispatcher.__module__.rpartition('.')[2]}.{dispatcher.__name__}"
    found = []
    for path in Path(dispatcher.stats.cache_path).glob(f"{name}-*.nb[ic]"):
        with suppress(FileNotFoundError):  # another process may be doing the same
            content = path.read_bytes()
            if content[-_SEAL:] != _checksum(content[:-_SEAL]):
                found.append(path)
    return found


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(_SEAL)  # from 1, or a file of four zeros would pass
