"""Runs a selection of cases on a backend."""

import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import headwise as hw
from headwise._internal.checks import positive_number, whole_number
from headwise._internal.services import Device, PathLike
from headwise._internal.services import progress as show_progress
from headwise_conformance import _row_cases
from headwise_conformance._case import Case
from headwise_conformance._execution import Declared
from headwise_conformance._functions.backend import FunctionBackend
from headwise_conformance._functions.libraries import library_of
from headwise_conformance._replay import Replay
from headwise_conformance._reruns import Reruns
from headwise_conformance._results import Report, Result, Timing, shown
from headwise_conformance._selection import Patterns, Selection, by_name, listed
from headwise_conformance._tables import KERNELS
from headwise_conformance._target import Target
from headwise_conformance._timing import timings
from headwise_conformance._workers import Here, Worker

GROWTH = 1000.0
_SHRUNK_FOR_EACH_KERNEL = 2
_MIN_SEARCH_SECONDS = 30.0


def run(
    device: Device = None,
    pattern: Patterns = (),
    *,
    max_size: int | None = None,
    progress: bool = False,
    exclude: Patterns = (),
    quick: bool = False,
    exitfirst: bool = False,
    jobs: int = 0,
    seed: int | None = None,
    minutes: float | None = None,
    shrink: bool = False,
    model: PathLike | None = None,
    model_input: PathLike | None = None,
    kernel: Patterns = (),
    time_against: Device = None,
) -> Report:
    """Run the cases that `cases` gives for these arguments, on a device's name or a backend.

    Args:
        exitfirst: stop at the first failure.
        jobs: how many worker processes to run them in, for a device that is given by name. With 0 they run here.
        seed, minutes: run other rows of the tables in their place: one covering set, or as many as there is time for.
        shrink: find a smaller case for failed rows of the tables. `seed`, `minutes` and `model` imply it.
        model, model_input: replay in their place the calls that this checkpoint makes on a text, or an image's `Path`.
        time_against: a second device. The rows of the group `sizes` that pass are timed on both.

    A selection with no case that the device can run raises `ConfigError`.
    """
    seed, replay = chosen_seed(seed, minutes), None if model is None else Replay(model, model_input)
    chosen = Selection(
        listed(pattern),
        listed(exclude),
        max_size,
        quick,
        seed,
        minutes,
        kernels=listed(kernel),
        replay=replay,
        timed=time_against is not None,
    )
    session = Session(Target(device), chosen, jobs, exitfirst=exitfirst, shrink=shrink, time_against=time_against)
    session.run(progress)
    return session.report()


def check_attention(
    fn: Callable[..., Any],
    *,
    device: Device = "torch",
    convention: str = "headwise",
    dtypes: Sequence[str] | None = None,
    **options: Any,
) -> Report:
    """Check one attention function, `fn(q, k, v, **options)`, on the arrays of `device`.

    Its parameters say which options it covers, and it may decline a call by raising `NotImplementedError`. Such cases
    are "unsupported". Gradients are checked where the array library can differentiate it.

    Args:
        convention: whose layout, names and causal alignment it has: "headwise", "sdpa" (torch's) or "flash".
        dtypes: by default those of float32, float16 and bfloat16 that the device has.
        options: those of `run`, such as `pattern`, `quick` and `exitfirst`. Failures are shrunk unless `shrink=False`.
    """
    return run(FunctionBackend(fn, library_of(device), convention, dtypes), **{"shrink": True, **options})


def chosen_seed(seed: int | None, minutes: float | None) -> int | None:
    return secrets.randbelow(10**6) if seed is None and minutes is not None else seed


class Session:
    """One run, whose `report` has what is known so far.

    With `jobs` None there is one worker, unless the device was registered by hand, and so exists in this process alone.
    """

    def __init__(
        self,
        target: Target,
        selection: Selection,
        jobs: int | None,
        *,
        exitfirst: bool = False,
        shrink: bool = False,
        growth: float = GROWTH,
        time_against: Device = None,
    ) -> None:
        device = target.device
        if jobs is not None and whole_number("jobs", jobs, least=0) and not isinstance(device, str | None):
            raise hw.ConfigError(f"jobs needs a device's name, by which a new process can find it; got {device!r}")
        self._target, self._selection, self._jobs, self._exitfirst = target, selection, jobs, exitfirst
        self._shrink, self._growth = shrink or selection.seed is not None, positive_number("growth", growth)
        self._shrink |= bool(selection.replay or target.function)
        self._other = None if time_against is None else library_of(time_against)
        self._timings: list[Timing] = []
        self._results: dict[int, Result] = {}
        self._histories: dict[str, Sequence[str]] = {}
        self._running: dict[int, str] = {}
        self._total, self._stopped = 0, False
        self.declared: Declared | None = None

    def report(self, interrupted: bool = False) -> Report:
        assert self.declared is not None
        results = [self._results[index] for index in sorted(self._results)]
        not_run = max(self._total - sum(index >= 0 for index in self._results), 0)
        running = tuple(self._running.values()) if interrupted else None
        declared, other = self.declared, self._other.name if self._other else None
        arguments, warnings = tuple(self._selection.arguments()), tuple(declared.warnings)
        return Report(
            declared.name, results, arguments, not_run, running, declared.kernels, warnings, other, self._timings
        )

    def run(self, progress: bool) -> None:
        with ExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(self._jobs or 1))  # it ends last, when nothing waits
            hosts, declared = self._hosts(stack)
            own = frozenset(declared.kernels if declared.uncovered is None else KERNELS)
            self._selection = replace(
                self._selection, uncovered=declared.uncovered, own_kernels=own, dtypes=tuple(declared.dtypes)
            )
            if self._selection.replay:
                stack.callback(self._selection.replay.close)
            chosen, minutes = self._selection.checked(), self._selection.minutes
            if not any(each.dtype in declared.dtypes for each in chosen):
                raise hw.ConfigError(
                    f"every selected case is in a dtype that {declared.name!r} lacks; "
                    f"it declares {', '.join(declared.dtypes)}"
                )
            unmatched = declared.unmatched()
            self._results = dict(enumerate(unmatched, -len(unmatched)))
            self.declared, self._total, started = declared, 0 if minutes else len(chosen), time.monotonic()
            stream = self._while_wanted(self._selection.stream(chosen), started + 60 * (minutes or math.inf))
            total = None if minutes else sum(each.dtype in declared.dtypes for each in chosen)
            with show_progress(f"conformance of {declared.name}", total, progress) as step:
                for _ in self._spread(stream, hosts, threads):
                    step()
            if self._shrink:
                self._shrink_failures(hosts[0], progress)
            stack.close()  # a device may serve one process at a time
            if isinstance(hosts[0], Worker):
                self._confirm_failures(max(_MIN_SEARCH_SECONDS, time.monotonic() - started), progress)
        if not minutes and all(result.status == "unsupported" for result in self._results.values()):
            tried = (self._results[index] for index, case in enumerate(chosen) if case.dtype in declared.dtypes)
            raise hw.ConfigError(f"none of the selected cases could run: {next(tried).message}")
        if self._other is not None:
            self._time(self._other, progress)

    def _time(self, other: hw.Backend, progress: bool) -> None:
        """A call of a model is timed once for each shape, on the table's values."""
        passed = (result for _, result in sorted(self._results.items()) if result.status == "passed")
        names = (next(_row_cases.stand_ins(r.name)).name if r.group == "model" else r.name for r in passed)
        rows = {name: parts for name in names if name.startswith("sizes/") and (parts := _row_cases.parts_of(name))}
        backend = self._target.backend()
        with show_progress("timing", len(rows), progress) as step:
            for name, (table, row, _, _) in rows.items():
                self._timings += timings(name, table, row, backend, other)
                step()

    def _hosts(self, stack: ExitStack) -> tuple[Sequence[Here | Worker], Declared]:
        if self._jobs != 0:
            workers = [stack.enter_context(closing(self._worker())) for _ in range(self._jobs or 1)]
            try:
                return workers, workers[0].start()
            except hw.BackendUnavailableError:
                if self._jobs:
                    raise
        here = Here(self._target.backend())
        return [here], here.declared

    def _worker(self) -> Worker:
        return Worker(self._target, self._selection.replay, self._growth)

    def _while_wanted(self, stream: Iterable[Case], deadline: float) -> Iterator[tuple[int, Case]]:
        for index, case in enumerate(stream):
            if self._stopped or time.monotonic() > deadline:
                return
            yield index, case

    def _spread(
        self, stream: Iterator[tuple[int, Case]], hosts: Sequence[Here | Worker], threads: ThreadPoolExecutor
    ) -> Iterator[None]:
        """Run the cases, and yield after each."""
        assert self.declared is not None
        idle = list(hosts)
        busy: dict[Future[tuple[Result, list[str]]], tuple[int, Here | Worker]] = {}

        def collect() -> Iterator[None]:
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                index, host = busy.pop(future)
                idle.append(host)
                self._note(index, *future.result())
                yield

        for index, case in stream:
            if unsupported := self.declared.unsupported(case):
                self._results[index] = unsupported
                continue
            self._running[index] = case.name
            if isinstance(hosts[0], Here):  # in the caller's own thread, with its modes
                self._note(index, *hosts[0].run(case))
                yield
                continue
            host = idle.pop()
            busy[threads.submit(host.run, case)] = index, host
            if not idle:
                yield from collect()
        while busy:
            yield from collect()

    def _note(self, index: int, result: Result, history: list[str]) -> None:
        assert self.declared is not None
        self._results[index] = result = self.declared.judged(result)
        del self._running[index]
        if result.status == "failed":
            self._histories[result.name] = history
        if self._exitfirst and result.status in ("failed", "stale"):
            self._stopped = True

    def _by_name(self, name: str) -> Case | None:
        return by_name(name) or (self._selection.replay.by_name(name) if self._selection.replay else None)

    def _failed(self) -> dict[int, Result]:
        return {index: result for index, result in sorted(self._results.items()) if result.status == "failed"}

    def _shrink_failures(self, host: Here | Worker, progress: bool) -> None:
        """The quickest to fail come first. The others are mostly the same fault."""
        for_kernel: dict[str, list[int]] = {}
        for index, result in sorted(self._failed().items(), key=lambda each: each[1].seconds):
            if (case := self._by_name(result.name)) and (case.group == "model" or _row_cases.by_name(case.name)):
                for_kernel.setdefault(case.table, []).append(index)
        chosen = [index for indices in for_kernel.values() for index in indices[:_SHRUNK_FOR_EACH_KERNEL]]
        with show_progress("shrinking failures", len(chosen), progress) as step:
            for index in chosen:
                result = self._results[index]

                def fails(case: Case, raised: bool = bool(result.trace)) -> bool:
                    found = host.run(case)[0]
                    return found.status == "failed" and bool(found.trace) == raised

                smallest = _row_cases.shrunk(result.name, fails)
                self._results[index] = replace(result, smallest="" if smallest == result.name else smallest)
                step()

    def _confirm_failures(self, seconds: float, progress: bool) -> None:
        """Try those that will be shown in a new process. If one needs earlier cases, so may those not tried."""

        def fails_after(earlier: Sequence[str], name: str) -> bool:
            with closing(self._worker()) as worker:
                return [worker.run(case)[0] for case in map(self._by_name, (*earlier, name)) if case][
                    -1
                ].status == "failed"

        reruns, names = Reruns(fails_after, self._histories, seconds), {r.name for r in shown(self.report().failures)}
        tried = {index: result for index, result in self._failed().items() if result.name in names}
        if self._selection.replay:  # each try runs the model again
            tried = {index: result for index, result in tried.items() if result.smallest}
        with show_progress("running failures again", len(tried), progress) as step:
            for index, result in tried.items():
                self._results[index] = reruns.confirmed(result)
                step()
        if any(result.alone is False for result in self._results.values()):
            self._results |= {i: replace(r, alone=False) for i, r in self._failed().items() if r.alone is None}
