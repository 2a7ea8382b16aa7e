"""Starts the process that runs chat templates, on the first chat, and talks to it."""

import atexit
import marshal
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from headwise import StateError
from headwise_models._text import template_worker

MOST_SECONDS = 2.0
MOST_BYTES = 512 << 20
_SCRIPT = Path(__file__).with_name("template_worker.py")


def run_template(program: str, names: Mapping[str, Any], most_characters: int) -> tuple[str, str]:
    """("text", the text), or one of "unreadable", "failed", "refused", "memory" and "time" with a message."""
    if not _can_start_python():
        return template_worker.render(program, dict(names), most_characters)
    return _worker(os.getpid()).ask(marshal.dumps([MOST_SECONDS, program, dict(names), most_characters]))


def _can_start_python() -> bool:
    """In a frozen application, or one that embeds Python, `sys.executable` is the application itself."""
    is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()  # the second is Nuitka's sign
    is_python = re.search("python|pypy", Path(sys.executable or "").name.lower())
    return bool(is_python and not is_frozen and _SCRIPT.is_file())


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._process: Any = None
        atexit.register(self._stop)

    def ask(self, request: bytes) -> tuple[str, str]:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                start = time.monotonic()
                with suppress(OSError):  # a process that has ended gives no answer below
                    self._process.stdin.writelines([b"%d\n" % len(request), request])
                    self._process.stdin.flush()
                outcome, _, size = self._process.stdout.readline().decode().partition(" ")
                data = self._process.stdout.read(int(size or 0))
            except BaseException:  # after an interrupt, the next request would get this one's answer
                self._stop()
                raise
            if size and len(data) == int(size):
                return outcome, data.decode(errors="surrogatepass")
            self._stop()
            return ("time", "") if time.monotonic() - start >= MOST_SECONDS else ("failed", "its process ended")

    def _start(self) -> None:
        self._stop()
        command = [sys.executable, "-P", "-S", str(_SCRIPT), str(MOST_BYTES), *map(str, sys.path)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        try:
            self._process = subprocess.Popen(command, start_new_session=True, **pipes)  # out of reach of Ctrl-C
            if not self._process.stdout.readline():
                raise OSError(f"it ended with status {self._process.wait()}")
        except OSError as error:
            raise StateError(
                f"a chat template runs in its own Python, and {sys.executable!r} failed: {error}"
            ) from error

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and self._owner == os.getpid():
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass


@cache
def _worker(pid: int) -> _Worker:
    """One for each process, so that a fork does not share its parent's pipes."""
    return _Worker()
