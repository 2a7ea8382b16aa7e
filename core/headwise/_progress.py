"""Shows the progress of long work on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0
_showing = ContextVar("headwise_progress", default=False)


@contextmanager
def progress(label: str, total: int | None, enabled: bool = True, *, unit: str = "") -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. Quick work shows nothing; a log gets lines in place of a bar."""
    done, started, on_terminal = 0, time.monotonic(), sys.stderr.isatty()
    due = started + (_QUIET_SECONDS if on_terminal else _LOG_SECONDS)
    advance_bar: Callable[[], None] | None = None

    with ExitStack() as stack:
        enabled = enabled and not _showing.get()  # work that is a step of larger work has no bar of its own
        if enabled:
            stack.callback(_showing.reset, _showing.set(True))

        def step() -> None:
            nonlocal done, due, advance_bar
            done += 1
            if advance_bar is not None:
                advance_bar()
            elif enabled and time.monotonic() >= due:
                if on_terminal:
                    advance_bar = _open_bar(stack, label, done, total, unit)
                else:
                    line = f"{label}: {done}{f' of {total}' if total else ''} {unit}".rstrip()
                    left = f", about {(time.monotonic() - started) * (total - done) / done:.0f} s left" if total else ""
                    print(line + left, file=sys.stderr, flush=True)
                    due = time.monotonic() + _LOG_SECONDS

        yield step


def _open_bar(stack: ExitStack, label: str, done: int, total: int | None, unit: str) -> Callable[[], None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    name, units = (TextColumn(text, markup=False) for text in ("{task.description}", unit))
    columns = (name, BarColumn(), MofNCompleteColumn(), units, TimeRemainingColumn())
    bar = stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False))
    task = bar.add_task(label, total=total, completed=done)
    return lambda: bar.advance(task)
