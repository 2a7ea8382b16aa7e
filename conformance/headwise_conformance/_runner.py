"""Runs a selection of cases on a backend."""

import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace

import headwise as hw
from headwise.checks import positive_number, whole_number
from headwise.services import Device, PathLike
from headwise.services import progress as show_progress
from headwise_conformance import _row_cases
from headwise_conformance._case import Case
from headwise_conformance._execution import Declared
from headwise_conformance._model_calls import of_model
from headwise_conformance._reruns import Reruns
from headwise_conformance._results import Report, Result, shown
from headwise_conformance._selection import Patterns, Selection, by_name, listed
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
) -> Report:
    """Run the cases that `cases` gives for these arguments, on a device's name or a backend.

    Args:
        exitfirst: stop at the first failure.
        jobs: how many worker processes to run them in, for a device that is given by name. With 0 they run here.
        seed, minutes: run other rows of the tables in their place: one covering set, or as many as there is time for.
        shrink: find a smaller case for failed rows of the tables. `seed`, `minutes` and `model` imply it.
        model, model_input: run in their place the calls that this checkpoint makes on a text, or an image's `Path`.

    A selection with no case that the device can run raises `ConfigError`.
    """
    selection = Selection(listed(pattern), listed(exclude), max_size, quick, chosen_seed(seed, minutes), minutes)
    if model is not None:
        selection = of_model(selection, model, model_input)
    session = Session(device, selection, jobs, exitfirst=exitfirst, shrink=shrink or model is not None)
    session.run(progress)
    return session.report()


def chosen_seed(seed: int | None, minutes: float | None) -> int | None:
    return secrets.randbelow(10**6) if seed is None and minutes is not None else seed


class Session:
    """One run, whose `report` has what is known so far.

    With `jobs` None there is one worker, unless the device was registered by hand, and so exists in this process alone.
    """

    def __init__(
        self,
        device: Device,
        selection: Selection,
        jobs: int | None,
        *,
        exitfirst: bool = False,
        shrink: bool = False,
        growth: float = GROWTH,
    ) -> None:
        if jobs is not None and whole_number("jobs", jobs, least=0) and not isinstance(device, str | None):
            raise hw.ConfigError(f"jobs needs a device's name, by which a new process can find it; got {device!r}")
        self._device, self._selection, self._jobs, self._exitfirst = device, selection, jobs, exitfirst
        self._shrink, self._growth = shrink or selection.seed is not None, positive_number("growth", growth)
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
        return Report(self.declared.name, results, tuple(self._selection.arguments()), not_run, running)

    def run(self, progress: bool) -> None:
        with ExitStack() as stack:
            threads = stack.enter_context(ThreadPoolExecutor(self._jobs or 1))  # it ends last, when nothing waits
            hosts, declared = self._hosts(stack)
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
            with show_progress(f"conformance of {declared.name}", self._total or None, progress) as step:
                for _ in self._spread(stream, hosts, threads):
                    step()
            if self._shrink:
                self._shrink_failures(hosts[0], progress)
            stack.close()  # a device may serve one process at a time
            if isinstance(hosts[0], Worker):
                self._confirm_failures(max(_MIN_SEARCH_SECONDS, time.monotonic() - started), progress)

    def _hosts(self, stack: ExitStack) -> tuple[Sequence[Here | Worker], Declared]:
        if self._jobs != 0:
            workers = [stack.enter_context(closing(self._worker())) for _ in range(self._jobs or 1)]
            try:
                return workers, workers[0].start()
            except hw.BackendUnavailableError:
                if self._jobs:
                    raise
        here = Here(hw.get_backend(self._device))
        return [here], here.declared

    def _worker(self) -> Worker:
        assert isinstance(self._device, str | None)
        return Worker(self._device, self._growth)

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
                yield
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

    def _failed(self) -> dict[int, Result]:
        return {index: result for index, result in sorted(self._results.items()) if result.status == "failed"}

    def _shrink_failures(self, host: Here | Worker, progress: bool) -> None:
        """The quickest to fail come first. The others are mostly the same fault."""
        for_kernel: dict[str, list[int]] = {}
        for index, result in sorted(self._failed().items(), key=lambda each: each[1].seconds):
            if _row_cases.by_name(result.name):
                for_kernel.setdefault(result.name.split("/")[-3], []).append(index)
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
                return [worker.run(case)[0] for case in map(by_name, (*earlier, name)) if case][-1].status == "failed"

        reruns, names = Reruns(fails_after, self._histories, seconds), {r.name for r in shown(self.report().failures)}
        tried = {index: result for index, result in self._failed().items() if result.name in names}
        with show_progress("running failures again", len(tried), progress) as step:
            for index, result in tried.items():
                self._results[index] = reruns.confirmed(result)
                step()
        if any(result.alone is False for result in self._results.values()):
            self._results |= {i: replace(r, alone=False) for i, r in self._failed().items() if r.alone is None}
