"""`python -m headwise_numpy` compiles the kernels, unless they are on disk already. `--print` also writes them out."""

import os
import sys
import time
from contextlib import ExitStack, suppress

from filelock import FileLock

from headwise_numpy import _cache, _loader

# Seconds for the program that started this. BLAS's threads wait for one another, so a short one would be several times
# slower beside the compiler.
_HEAD_START = 2


def _compiled() -> bytes:
    name = _cache.file_name()
    with ExitStack() as held:
        for folder in _cache.folders():
            with suppress(OSError):  # of processes that start together, one does the work
                held.enter_context(FileLock(folder / f"{name}.lock"))
                break
        if (content := _cache.read(name)) is None:
            for variable in [each for each in os.environ if each.startswith("NUMBA_") and each != "NUMBA_CACHE_DIR"]:
                del os.environ[variable]
            os.environ["NUMBA_OPT"] = "0"  # the whole program is optimised at the end
            from headwise_numpy._compiled.build import build

            _loader.load(content := build())  # LLVM ends a process that loads bad code, and this is the one to lose
            _cache.write(name, content)
    return content


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--print"]):
        sys.exit(__doc__)
    if sys.argv[1:]:
        time.sleep(_HEAD_START)
    code = _compiled()
    if sys.argv[1:]:
        sys.stdout.buffer.write(code)
