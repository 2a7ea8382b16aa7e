"""Finds out what it takes to see a failure again, since a backend may carry state from case to case."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from headwise_conformance._results import Result

MAX_BEFORE = 8

FailsAfter = Callable[[Sequence[str], str], bool]  # whether a new process that runs these, and then this, fails this


class Reruns:
    """`histories` has, for each failure, the cases that its process had run before. The search for the ones that matter
    among those ends after `seconds`."""

    def __init__(self, fails_after: FailsAfter, histories: Mapping[str, Sequence[str]], seconds: float) -> None:
        self._fails_after, self._histories, self._deadline = fails_after, histories, time.monotonic() + seconds
        self._needed_before: list[str] = []

    def confirmed(self, result: Result) -> Result:
        if result.smallest and self._fails_after((), result.smallest):
            return replace(result, alone=True)
        history = self._histories[result.name]
        if not history or self._fails_after((), result.name):
            return replace(result, smallest="", alone=True)
        return replace(result, smallest="", alone=False, after=self._needed(history, result.name))

    def _needed(self, history: Sequence[str], name: str) -> tuple[str, ...]:
        def enough(part: Sequence[str]) -> bool:
            return 0 < len(part) < len(history) and time.monotonic() < self._deadline and self._fails_after(part, name)

        likely = (
            [each for each in history if each in self._needed_before],
            [e for e in history if _kernel_and_dtype(e) == _kernel_and_dtype(name)],
        )
        while smaller := next(
            filter(enough, (*likely, history[: len(history) // 2], history[len(history) // 2 :])), None
        ):
            history, likely = smaller, ([], [])
        if len(history) > MAX_BEFORE:
            return ()
        self._needed_before += history
        return tuple(history)


def _kernel_and_dtype(name: str) -> tuple[str, str]:
    """The kernel or layer, and the dtype."""
    subject = name.partition("/kernel.")[2] or name.partition("/layer.")[2] or name.partition("/")[2]
    return subject.replace("/", ".").partition(".")[0], name.rpartition("/")[2]
