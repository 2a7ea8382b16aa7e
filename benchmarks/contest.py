"""Runs contenders in turn, each in a process of its own, so that noise falls on all alike and no state is shared."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
_SETTLE_SECONDS = 0.15  # the last contender's threads spin for a while after its work


@dataclass(frozen=True)
class Contender:
    """`function` of the package `work`, with its arguments, and the interpreter and extra variables to run it."""

    function: str
    arguments: tuple[Any, ...] = ()
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Result:
    """`added` and `peak` are resident bytes: what the first call added, and the most that the process held."""

    added: int
    peak: int
    first: float  # the seconds of the first call
    answer: list[float] = field(repr=False)
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half of the range, as a share of the median."""
        return (max(self.seconds) - min(self.seconds)) / 2 / self.median

    def distance(self, other: "Result") -> float:
        """The largest difference between two answers, as a share of the other's largest value."""
        ours, theirs = np.array(self.answer), np.array(other.answer)
        return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


class _Process:
    def __init__(self, contender: Contender, stack: ExitStack) -> None:
        command = [contender.python, "-m", "benchmarks.worker", contender.function, json.dumps(contender.arguments)]
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._child: Any = stack.enter_context(
            subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **contender.environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
            )
        )
        self.result = Result(**self._reply())

    def time(self, calls: int) -> None:
        time.sleep(_SETTLE_SECONDS)
        print(calls, file=self._child.stdin, flush=True)
        self.result.seconds.append(self._reply())

    def _reply(self) -> Any:
        if not (line := self._child.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self._child.args[3:]} failed:\n{self._log.read()[-3000:]}")
        return json.loads(line)


def contest(contenders: Mapping[str, Contender], rounds: int, calls: int = 1) -> dict[str, Result]:
    """After a first call each, time `rounds` turns of `calls` calls."""
    with ExitStack() as stack:
        processes = {name: _Process(contender, stack) for name, contender in contenders.items()}
        for _ in range(rounds):
            for process in processes.values():
                process.time(calls)
    return {name: process.result for name, process in processes.items()}
