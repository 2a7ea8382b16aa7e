"""One call of a table's row, in every pass, against the reference."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

import headwise as hw
from headwise._internal.checks import scale_of
from headwise.backend import Array
from headwise_conformance._layouts import laid_out
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.profiles import SIGNALS, last_token_only, with_nan
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import CheckError, Host, NoGradientError, Side, Trial

# The rule's factor s / (2s + epsilon) magnifies the rounding of a score near 0, and among millions some are.
_EPSILONS = {"float64": 1e-6, "float32": 0.25, "float16": 1e-4, "bfloat16": 1e-4}
_FEW = 8  # so few numbers may all be near zero by chance
STEPS = 1000  # of a generation, so that a backend takes its paths for long ones


class PassResult(NamedTuple):
    """`dtypes` has those that the contract fixes. `gain` is the power of two by which the signal was scaled."""

    label: str
    pass_name: str
    arrays: Arrays
    dtypes: dict[str, str]
    gain: float = 1.0


class RowCall:
    """A row with its inputs. `placed` has each array that the backend was given, with what it held.

    Args:
        when: how a failure's message starts.
        hosts: the inputs, if they are not to be drawn.
    """

    def __init__(
        self,
        table: Table,
        row: Values,
        trial: Trial,
        when: str = "",
        *,
        epsilon: float | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self.table, self.row, self.trial, self.when = table, row, trial, when
        # Hard scores move an output by more than the small epsilon of 16 bits, and relevance divides by the two.
        is_hard = row["profile"] != "usual" and trial.dtype != "float64"
        self.config = hw.LRPConfig(epsilon=epsilon or _EPSILONS["float32" if is_hard else trial.dtype])
        self.hosts = hosts or table.draw(row, trial)
        if row["profile"] == "nan":
            name = next(iter(self.hosts))
            self.hosts[name] = with_nan(self.hosts[name])
        self.noise: Hosts = {}
        self.placed: dict[str, tuple[Array, Host]] = {}

    def inputs(self, side: Side) -> Arrays:
        return self._put(side, "the input", self.hosts)

    def passes(self, side: Side) -> Iterator[PassResult]:
        """The reference skips the calls whose results it has already."""
        table, row, wide = self.table, self.row, self.table.wide(self.row)

        def forward(label: str, outputs: Arrays) -> PassResult:
            return PassResult(label, "forward", outputs, {n: side.wide if n in wide else side.dtype for n in outputs})

        arrays = self.inputs(side)
        run = table.start(row, side, arrays)
        yield forward("", run.outputs | table.inspect(row, side, arrays))
        with side.backend.decoding(STEPS) if table.is_step(row) else nullcontext():
            inferred = table.infer(row, side, arrays) if side is self.trial else run.outputs
        yield forward("in inference,", inferred)
        if table.has_gradients and row["profile"] != "nan":  # how far a NaN spreads backward is open
            try:
                yield from self._reverse_passes(side, run)
            except NoGradientError as reason:
                self.trial.note = str(reason)

    def _reverse_passes(self, side: Side, run: Run) -> Iterator[PassResult]:
        table, trial, power = self.table, self.trial, SIGNALS[self.row["signal"]]
        if not self.noise:
            shaped = last_token_only if self.row["profile"] == "last_token" else np.asarray
            self.noise = {name: shaped(trial.many(*out.shape)) for name, out in run.outputs.items()}
        gain = 2.0**power if side is trial else 1.0
        gradient_gain = 2.0 ** (power // 4) if side.dtype == "float16" else gain

        def scaled(hosts: Hosts, factor: float, dtype: str) -> Hosts:
            return hosts if factor == 1 else {name: trial.rounded(factor * x, dtype) for name, x in hosts.items()}

        def back(label: str, pass_name: str, signals: Arrays, is_wide: bool = True, gain: float = gain) -> PassResult:
            dtypes = dict.fromkeys(signals, side.wide if is_wide else side.dtype)
            return PassResult(label, pass_name, signals, dtypes, gain)

        grads = self._put(side, "the gradient given for", scaled(self.noise, gradient_gain, side.dtype))
        gradients = run.backward(grads)
        yield back("gradient of", "backward", gradients, table.wide_signals, gradient_gain)
        if run.modified_gradient:
            signals = self._put(side, "the signal given for", scaled(self.noise, gain, side.wide), True)
            for rule in table.rules(self.row, trial.dtype):
                known = table.has_plain_rule and side is not trial
                found = gradients if known else run.modified_gradient(signals, hw.LRPConfig(attention=rule))
                yield back("gradient form of the relevance of", "backward", found)
        if run.relevance:
            seeded = {n: trial.rounded(gain * side.get(run.outputs[n]) * x, side.wide) for n, x in self.noise.items()}
            found = run.relevance(self._put(side, "the relevance given for", seeded, True), self.config)
            yield back("relevance of", "relevance", found)

    def judge(self, results: Iterable[PassResult], truths: Iterable[PassResult] | None = None) -> None:
        trial = self.trial
        for found, truth in zip(results, truths or self.passes(trial.reference), strict=False):
            self._judge_pass(found, truth)
            if found.label == "gradient of" or not self.table.has_plain_rule:
                missing = truth.arrays.keys() - found.arrays.keys()
                trial.require(not missing or not found.arrays, f"{found.label} {', '.join(sorted(missing))} is missing")
        for what, (array, host) in self.placed.items():
            if not np.array_equal(trial.backend.to_numpy(array), host):
                trial.equal(f"{self.when} after the passes, {what}".strip(), array, host)

    def _judge_pass(self, found: PassResult, truth: PassResult) -> None:
        table, row, trial, is_usual = self.table, self.row, self.trial, self.row["profile"] == "usual"
        min_scales, min_tolerance = _min_scales(truth), table.min_tolerance(row, self.hosts, trial.dtype)
        bounds = cache(partial(table.rounding, row, self.hosts, self.noise, found.pass_name, trial.dtype))
        for name, array in found.arrays.items():
            what, expected = " ".join(filter(None, (self.when, found.label, name))), truth.arrays.get(name)
            if expected is None:
                continue  # a backend may give more than it must
            trial.has(what, array, expected.shape, found.dtypes[name])
            scale = min_scales[name] if is_usual else np.maximum(_token_scales(expected), min_scales[name])
            if found.gain != 1:
                expected, scale = found.gain * expected, found.gain * scale
            close = partial(trial.close, what, array, expected, found.pass_name, min_tolerance=min_tolerance)
            try:
                close(min_scale=scale)
            except CheckError:  # the bounds cost as much as the pass, so they wait until they are needed
                slack = found.gain * np.nan_to_num(bounds().get(name, 0.0))
                close(min_scale=scale, slack=slack + (0 if is_usual else _out_of_range(expected, found.dtypes[name])))

    def _put(self, side: Side, role: str, hosts: Hosts, all_wide: bool = False) -> Arrays:
        """An array that was given before is written to in place."""
        if side is not self.trial:
            return dict(hosts)
        wide, arrays = self.table.wide(self.row), {}
        for name, host in hosts.items():
            array, before = self.placed.get(key := f"{role} {name}", (None, None))
            if before is not host:
                dtype = side.wide if all_wide or name in wide else side.dtype
                fresh = laid_out(side, host, dtype, self.row.get("layout", "packed"))
                if array is None or not side.backend.mutable:
                    array = fresh
                else:
                    array[...] = fresh
            self.placed[key], arrays[name] = (array, host), array
        return arrays


def _min_scales(truth: PassResult) -> dict[str, float]:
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


def _token_scales(expected: Host) -> Host:
    """The scale of each token's error, so that one massive token does not hide the errors of all others."""
    sizes = np.nan_to_num(abs(np.atleast_1d(expected)).max(axis=-1, keepdims=True))
    largest = float(sizes.max()) or 1.0
    scales: Host = np.clip(4 * np.maximum(sizes, np.median(sizes)), largest / 256, largest)
    return scales


def _out_of_range(expected: Host, dtype: str) -> Host:
    """The slack for results that underflow or overflow their dtype."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return np.where(abs(expected) > float(limits.max) / 2, np.inf, max(float(limits.smallest_subnormal), 1e-30))
