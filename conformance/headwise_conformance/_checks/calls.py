"""A row of a table, called once or in a sequence of calls."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, zip_longest
from types import FrameType
from typing import Any

import numpy as np

from headwise_conformance._checks.row_call import PassResult, RowCall
from headwise_conformance._own_code import own_packages
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Trial, UnsupportedError

_THREADS, _ROUNDS = 3, 2
_REVERSED = 33  # calls whose reverse passes run while the first call's results are held
_LARGE = 60.0  # the cost past which a row's history is cut short
_LENGTHS = ("tokens", "queries", "keys", "past")


def once(table: Table, row: Values, trial: Trial) -> None:
    call = RowCall(table, row, trial)
    call.judge(call.passes(trial))


def in_place(table: Table, row: Values, trial: Trial) -> None:
    """The same arrays with other contents, as after a step of training; then new arrays at their addresses."""
    call = RowCall(table, row, trial)
    call.judge(call.passes(trial))
    if trial.backend.mutable:
        call.when, other = "after a small change in place,", table.draw(row, trial)
        for name, host in call.hosts.items():  # which a checksum of its ends, or of a sample, would miss
            changed, middle = host.copy(), slice(host.size // 2, host.size // 2 + min(host.size // 4 + 1, 32))
            changed.flat[middle] = other[name].flat[middle]
            call.hosts[name] = changed
        call.judge(call.passes(trial))
        call.when, call.hosts, call.noise = "after a change in place,", other, {}
        call.judge(call.passes(trial))
    call.placed.clear()
    call = RowCall(table, row, trial, "with new arrays in place of freed ones,")
    call.judge(call.passes(trial))


def varied(table: Table, row: Values, trial: Trial) -> None:
    """Calls that differ in one option or one size. They take turns at each pass, and are judged when all are done."""
    calls = [RowCall(table, row, trial)]
    for name, values in table.dimensions.items():
        others = [row | {name: value} for value in values if value != row[name]]
        others = [each for each in others if table.allows(each) and table.cost(each) <= 2 * table.cost(row)]
        if row[name] != values[0]:  # another window, say, and not only none
            others = others[1:] + others[:1]
        if others and (name in table.options or name in _LENGTHS):
            calls.append(RowCall(table, others[0], trial, f"in a later call with {name} {others[0][name]},"))
    calls.append(RowCall(table, row, trial, "in the first call again, with epsilon 1,", epsilon=1.0))
    started: dict[RowCall, Iterator[PassResult]] = {}
    for call in calls:
        with suppress(*([UnsupportedError] if started else [])):
            started[call] = chain([next(passes := call.passes(trial))], passes)
    turns = list(zip_longest(*started.values()))
    for call, results in zip(started, zip(*turns, strict=True), strict=True):
        call.judge(filter(None, results))


def deep(table: Table, row: Values, trial: Trial) -> None:
    """The first layer's results are held, and reversed, while those of a deep model's later layers are alive."""
    is_large = table.cost(row) > _LARGE
    depth = min(table.depth, _REVERSED) if is_large else table.depth
    first = RowCall(table, row, trial, f"in the first of {depth} calls,")
    last = RowCall(table, row, trial, f"in the last of {depth} calls,")
    results = [next(passes := first.passes(trial))]
    arrays = last.inputs(trial)
    held = [table.start(row, trial, arrays) for _ in range(depth)]
    for name, output in held[-1].outputs.items():
        trial.equal(f"the repeated {name}", output, trial.get(held[-2].outputs[name]))
    results += passes
    later = [list(last.passes(trial)) for _ in range(1 if is_large else min(_REVERSED, depth // 2))]
    first.judge(results)
    last.judge(later[-1])


def leftovers(table: Table, row: Values, trial: Trial) -> None:
    """Calls full of NaN or of huge numbers go before, with the same shapes and with larger ones."""
    call = RowCall(table, row, trial)
    truths = list(call.passes(trial.reference))
    sizes = [name for name in table.sizes if isinstance(row[name], int) and row[name]]
    longer = row | {name: row[name] // 64 * 64 + 64 for name in sizes if name in _LENGTHS and row[name] > 1}
    larger = longer | {name: -(-row[name] // 64) * 64 for name in sizes if name not in _LENGTHS and row[name] > 32}
    larger |= {"batch": row["batch"] + 1} if "batch" in row else {}
    for shape, before, junk in (
        ("larger", larger, np.nan),
        ("longer", longer, np.nan),
        ("similar", row, 3e4),
        ("similar", row, np.nan),
    ):
        if table.is_valid(before):
            earlier = RowCall(table, before, trial)
            floats = {name: x for name, x in earlier.hosts.items() if x.dtype.kind == "f"}
            earlier.hosts |= {name: np.copysign(junk, x) for name, x in floats.items()}
            with suppress(UnsupportedError):
                outputs = next(passes := earlier.passes(trial)).arrays
                earlier.noise = {name: np.full(out.shape, junk) for name, out in outputs.items() if name != "weights"}
                list(passes)
            call.when = f"after a {shape} call full of {junk:g},"
            call.judge(call.passes(trial), truths)


def threads(table: Table, row: Values, trial: Trial) -> None:
    """Each thread has its own inputs, of the same shapes."""
    calls = [RowCall(table, row, trial, f"in one of {_THREADS} threads,") for _ in range(_THREADS)]
    truths = [list(call.passes(trial.reference)) for call in calls]
    barrier, tracer = threading.Barrier(_THREADS), _taking_turns(own_packages(trial.backend))

    def work(call: RowCall) -> list[list[PassResult]]:
        rounds = []
        sys.settrace(tracer)
        try:
            with trial.backend.guard():
                for _ in range(_ROUNDS):
                    call.placed.clear()
                    rounds.append([found for found in call.passes(trial) if barrier.wait() >= 0])
            trial.backend.synchronize()
        except BaseException:
            barrier.abort()
            raise
        return rounds

    with ThreadPoolExecutor(_THREADS) as pool:
        futures = [pool.submit(work, call) for call in calls]
    for future in sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError)):
        future.result()
    for call, future, truth in zip(calls, futures, truths, strict=True):
        for results in future.result():
            call.judge(results, truth)


def _taking_turns(packages: set[str]) -> Callable[[FrameType, str, Any], Any]:
    """A trace function that lets other threads run at each line of the backend's own code.

    A race then shows in every run, even on one core. A line that loops gives way on its first few rounds only.
    """
    visits: dict[tuple[object, ...], int] = {}

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in packages:
            return None
        place = (threading.get_ident(), frame.f_code, frame.f_lineno)
        visits[place] = visits.get(place, 0) + 1
        if event == "line" and visits[place] <= 4 * _ROUNDS:
            time.sleep(1e-4)
        return trace

    return trace
