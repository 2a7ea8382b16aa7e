"""The file of machine code that the compiler leaves on disk."""

import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

_SOURCES = Path(__file__).with_name("_compiled")
_CHECKSUM_BYTES = 4


def file_name() -> str:
    """It changes with the kernels' source, the processor and the compiler."""
    from llvmlite import __version__, binding

    processor = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.py")))
    setting = f"{processor} {__version__} {object.__basicsize__}".encode()
    return f"kernels-{zlib.crc32(sources):08x}-{zlib.crc32(setting):08x}.nbc"


def folders() -> list[Path]:
    """The package's own, which serves all its users; and the user's, which serves all their environments."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "headwise").absolute()]
    homes = (Path(os.environ.get("XDG_CACHE_HOME", "")), Path(os.path.expanduser("~"), ".cache"))
    usable = [home / "headwise" for home in homes if home.is_absolute() and home.parent.is_dir()]
    return [*usable[:1], _SOURCES / "__pycache__"]


def read(name: str) -> bytes | None:
    """A file ends in its checksum, since one changed byte of machine code may crash or give wrong numbers."""
    for folder in folders():
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if content[-_CHECKSUM_BYTES:] == _checksum(content[:-_CHECKSUM_BYTES]):
                return content[:-_CHECKSUM_BYTES]
    return None


def write(name: str, content: bytes) -> None:
    """Into each folder that takes it. If none does, the next process compiles it again."""
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as own:
                Path(own, name).write_bytes(content + _checksum(content))
                os.replace(Path(own, name), folder / name)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(_CHECKSUM_BYTES)  # from 1, or a file of four zeros would pass
