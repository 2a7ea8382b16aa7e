"""Lets Ctrl-C end the `headwise` command quietly while it is still importing, before any handler of ours is in place.

The package is imported ahead of its entry point, so this cannot wait for `main`. Other programs are left alone.
"""

import os
import signal
import sys
from contextlib import suppress

INTERRUPTED = 130  # a shell's status for SIGINT


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # what Python shows until it has found the module
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "headwise"
    return bool(sys.argv) and os.path.basename(sys.argv[0]).removesuffix(".exe") == "headwise"


def _leave(*_: object) -> None:
    """Nothing has been done yet. An exception would not do: an extension that is being imported may swallow it."""
    with suppress(OSError):
        os.write(2, b"\nInterrupted.\n")
    os._exit(INTERRUPTED)


def finish() -> None:
    """From here on, Ctrl-C raises `KeyboardInterrupt` as usual."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
