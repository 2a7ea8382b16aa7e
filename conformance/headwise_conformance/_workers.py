"""Where cases run: in this process, or in one of their own, which a kernel may crash or fill.

A worker is given a case's name on each line of its input, and answers with a line of JSON.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

import headwise as hw
from headwise_conformance._case import Case
from headwise_conformance._execution import Declared, attempt
from headwise_conformance._replay import Replay
from headwise_conformance._results import Result, result_from
from headwise_conformance._selection import by_name
from headwise_conformance._target import Target

# Ctrl-C is the parent's to answer. A backend's own prints go to standard error, even those of C code.
_START = """
import faulthandler, json, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
faulthandler.enable()
names, answers = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(2, 1)
sys.path[:], *job = json.loads(sys.argv[1])
from headwise_conformance._workers import serve
serve(*job, names, answers)
"""


class Here:
    """This process."""

    def __init__(self, backend: hw.Backend) -> None:
        self.backend, self.declared = backend, Declared.by(backend)

    def run(self, case: Case) -> tuple[Result, list[str]]:
        return attempt(self.backend, case), []

    def close(self) -> None:
        pass


class Worker:
    """A process, which is replaced when it has died, or grown by `growth` megabytes."""

    def __init__(self, target: Target, replay: Replay | None, growth: float) -> None:
        self._job = [target, replay and replay.arguments[1:]]
        self._device, self._growth, self._closed = target.device, growth * 1e6, False
        self._process: subprocess.Popen[str] | None = None
        self._history: list[str] = []

    def start(self) -> Declared:
        command = [sys.executable, "-u", "-c", _START, json.dumps([list(map(str, sys.path)), *self._job])]
        self._process = process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._history = []
        answer = None if self._closed else _answer(process)
        if answer is None or "refusal" in answer:
            ending = self._stop()
            if answer is None:
                raise hw.StateError(f"the process {ending} while it loaded the device {self._device or 'by default'!r}")
            raise (hw.BackendUnavailableError if answer["unavailable"] else hw.ConfigError)(answer["refusal"])
        self._most = psutil.Process(process.pid).memory_info().rss + self._growth
        return Declared(**answer)

    def run(self, case: Case) -> tuple[Result, list[str]]:
        """The result, and the cases that the same process had run before."""
        if self._process is None:
            self.start()
        process, started = self._process, time.perf_counter()
        assert process is not None
        assert process.stdin is not None
        with suppress(OSError):  # it has died, and then it gives no answer either
            print(case.name, file=process.stdin, flush=True)
        if (answer := _answer(process)) is None:
            result = Result(case.name, "failed", f"the process {self._stop()}", time.perf_counter() - started)
        else:
            result = result_from(answer)
            rss = psutil.Process(process.pid).memory_info().rss
            if case.group == "model" and not self._history:  # the model itself is no growth
                self._most = rss + self._growth
            if rss > self._most:
                self._stop()
        before = list(self._history) if result.status == "failed" else []
        self._history.append(case.name)
        return result, before

    def close(self) -> None:
        """It may be called while another thread waits in `run`."""
        self._closed = True
        self._stop()

    def _stop(self) -> str:
        """End the process, and say how it ended."""
        process, self._process = self._process, None
        if process is None:
            return "was stopped"
        assert process.stdin is not None
        with suppress(OSError):
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        process.kill()
        status = process.wait()
        assert process.stdout is not None
        process.stdout.close()
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


def _answer(process: "subprocess.Popen[str]") -> Any:
    assert process.stdout is not None
    line = process.stdout.readline()
    return json.loads(line) if line.endswith("\n") else None


def serve(target: list[Any], model: list[str] | None, names_file: int, answers_file: int) -> None:
    with os.fdopen(names_file) as names, os.fdopen(answers_file, "w", buffering=1) as answers:
        try:
            backend = Target(*target).backend()
            print(json.dumps(Declared.by(backend)._asdict()), file=answers)
        except hw.HeadwiseError as error:
            unavailable = isinstance(error, hw.BackendUnavailableError)
            print(json.dumps({"refusal": str(error), "unavailable": unavailable}), file=answers)
            return
        replay = model and Replay(model[0], (Path if "--image" in model[1:2] else str)(model[2]) if model[1:] else None)
        for name in map(str.strip, names):
            case = by_name(name) or (replay.by_name(name) if replay else None)
            assert case is not None
            print(json.dumps(asdict(attempt(backend, case))), file=answers)
