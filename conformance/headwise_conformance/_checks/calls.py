"""A row of a table against the reference, in every pass: called once, called again after a change, and in threads."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import zip_longest
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

import headwise as hw
from headwise.backend import Array
from headwise.checks import scale_of
from headwise_conformance._layouts import laid_out
from headwise_conformance._subjects import Arrays, Hosts
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Host, Side, Trial

# The rule's factor s / (2s + epsilon) magnifies the rounding of a score near 0, and among millions some are.
_EPSILONS = {"float64": 1e-6, "float32": 0.25, "float16": 1e-4, "bfloat16": 1e-4}
_FEW = 8  # so few numbers may all be near zero by chance
_STEPS = 1000
_THREADS, _ROUNDS = 3, 2


class _Found(NamedTuple):
    """`dtypes` has those that the contract fixes."""

    label: str
    pass_name: str
    arrays: Arrays
    dtypes: dict[str, str]


class _Call:
    """A row with its inputs. `placed` has each array that the backend was given, with what it held."""

    def __init__(self, table: Table, row: Values, trial: Trial, when: str = "", epsilon: float | None = None) -> None:
        self.table, self.row, self.trial, self.when = table, row, trial, when
        self.config = hw.LRPConfig(epsilon=epsilon or _EPSILONS[trial.dtype])
        self.hosts = table.draw(row, trial)
        self.noise: Hosts = {}
        self.placed: dict[str, tuple[Array, Host]] = {}

    def passes(self, side: Side) -> Iterator[_Found]:
        """The reference skips the calls whose results it has already."""
        table, row, wide, is_under_test = self.table, self.row, self.table.wide(self.row), side is self.trial

        def put(role: str, hosts: Hosts, all_wide: bool = False) -> Arrays:
            return {n: self._put(side, f"{role} {n}", host, all_wide or n in wide) for n, host in hosts.items()}

        def forward(label: str, outputs: Arrays) -> _Found:
            return _Found(label, "forward", outputs, {n: side.wide if n in wide else side.dtype for n in outputs})

        def back(label: str, pass_name: str, signals: Arrays, is_wide: bool = True) -> _Found:
            return _Found(label, pass_name, signals, dict.fromkeys(signals, side.wide if is_wide else side.dtype))

        arrays = put("the input", self.hosts)
        run = table.start(row, side, arrays)
        yield forward("", run.outputs | table.inspect(row, side, arrays))
        with side.backend.decoding(_STEPS) if table.is_step(row) else nullcontext():
            inferred = table.infer(row, side, arrays) if is_under_test else run.outputs
        yield forward("in inference,", inferred)
        if run.modified_gradient is None:
            return
        self.noise = noise = self.noise or {name: self.trial.many(*out.shape) for name, out in run.outputs.items()}
        gradients = run.backward(put("the gradient given for", noise))
        yield back("gradient of", "backward", gradients, table.wide_signals)
        signals = put("the signal given for", noise, True)
        for rule in table.rules(row, self.trial.dtype):
            known = table.has_plain_rule and not is_under_test
            found = gradients if known else run.modified_gradient(signals, hw.LRPConfig(attention=rule))
            yield back("gradient form of the relevance of", "backward", found)
        if run.relevance:
            seeded = {name: self.trial.rounded(side.get(run.outputs[name]) * noise[name], side.wide) for name in noise}
            found = run.relevance(put("the relevance given for", seeded, True), self.config)
            yield back("relevance of", "relevance", found)

    def judge(self, results: Iterable[_Found], truths: Iterable[_Found] | None = None) -> None:
        trial, floor = self.trial, self.table.min_tolerance(self.row)
        for found, truth in zip(results, truths or self.passes(trial.reference), strict=True):
            least = _min_scales(truth)
            for name, array in found.arrays.items():
                what, expected = " ".join(filter(None, (self.when, found.label, name))), truth.arrays.get(name)
                if expected is not None:  # a backend may give more than it must
                    trial.has(what, array, expected.shape, found.dtypes[name])
                    trial.close(what, array, expected, found.pass_name, min_scale=least[name], min_tolerance=floor)
            if found.label == "gradient of" or not self.table.has_plain_rule:
                missing = truth.arrays.keys() - found.arrays.keys()
                trial.require(not missing or not found.arrays, f"{found.label} {', '.join(sorted(missing))} is missing")
        for what, (array, host) in self.placed.items():
            if not np.array_equal(trial.backend.to_numpy(array), host):
                trial.equal(f"{self.when} after the passes, {what}".strip(), array, host)

    def _put(self, side: Side, key: str, host: Host, is_wide: bool) -> Array:
        if side is not self.trial:
            return host
        dtype = side.wide if is_wide else side.dtype
        array = laid_out(side, host, dtype, self.row.get("layout", "packed"))
        if key in self.placed:
            fresh, (array, before) = array, self.placed[key]
            if before is not host:
                array[...] = fresh
        self.placed[key] = array, host
        return array


def _min_scales(truth: _Found) -> dict[str, float]:
    """A signal is a sum, whose terms may cancel: by chance among few numbers, or because a query sees one key."""
    scales = {name: scale_of(array) for name, array in truth.arrays.items()}
    largest, least = max(scales.values(), default=0), {}
    for name, array in truth.arrays.items():
        if name == "inverse_std":
            least[name] = 0.0
        elif array.size < _FEW or scales[name] <= 1e-9 * largest:
            least[name] = max(largest, 1.0) * (1 if array.size < _FEW else 4)
        else:
            least[name] = 0.0 if truth.pass_name == "forward" else min(largest, 1.0) / 10
    return least


def once(table: Table, row: Values, trial: Trial) -> None:
    call = _Call(table, row, trial)
    call.judge(call.passes(trial))


def in_place(table: Table, row: Values, trial: Trial) -> None:
    """The same arrays with other contents, as after a step of training; then new arrays at their addresses."""
    call = _Call(table, row, trial)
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
    call = _Call(table, row, trial, "with new arrays in place of freed ones,")
    call.judge(call.passes(trial))


def varied(table: Table, row: Values, trial: Trial) -> None:
    """Calls that differ in one option or one size. They take turns at each pass, and are judged when all are done."""
    calls = [_Call(table, row, trial)]
    for name, values in table.dimensions.items():
        others = [row | {name: value} for value in values if value != row[name]]
        others = [each for each in others if table.allows(each) and table.cost(each) <= 2 * table.cost(row)]
        if row[name] != values[0]:  # another window, say, and not only none
            others = others[1:] + others[:1]
        if others and (name in table.options or name in ("tokens", "queries", "keys")):
            calls.append(_Call(table, others[0], trial, f"in a later call with {name} {others[0][name]},"))
    calls.append(_Call(table, row, trial, "in the first call again, with epsilon 1,", 1.0))
    turns = list(zip_longest(*(call.passes(trial) for call in calls)))
    for call, results in zip(calls, zip(*turns, strict=True), strict=True):
        call.judge(filter(None, results))


def threads(table: Table, row: Values, trial: Trial) -> None:
    """Each thread has its own inputs, of the same shapes."""
    calls = [_Call(table, row, trial, f"in one of {_THREADS} threads,") for _ in range(_THREADS)]
    truths = [list(call.passes(trial.reference)) for call in calls]
    barrier, tracer = threading.Barrier(_THREADS), _taking_turns(trial.backend)

    def work(call: _Call) -> list[list[_Found]]:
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


def _taking_turns(backend: hw.Backend) -> Callable[[FrameType, str, Any], Any]:
    """A trace function that lets other threads run at each line of the backend's own code.

    A race then shows in every run, even on one core. A line that loops gives way on its first few rounds only.
    """
    packages = {base.__module__.partition(".")[0] for base in type(backend).__mro__} - {"headwise", "abc", "builtins"}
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
