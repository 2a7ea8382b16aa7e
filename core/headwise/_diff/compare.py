"""Measures one side against the recording of another."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headwise._diff.outcome import DiffOutcome, Prediction, compare_predictions
from headwise._diff.passes import ENDS, PARAMETER, Listener, Parts
from headwise._diff.recording import Outcome, Recording
from headwise._diff.result import Diff, StageDiff
from headwise._errors import ConfigError
from headwise._tolerances import discrepancy, scale_of, tolerance

Runner: TypeAlias = Callable[[Listener], None]

_TOLERANCE_OF = {"inference": "forward", "decode": "forward", "relevance_gradient": "relevance"}
# An array can be zero but for rounding, as the gradient of k's bias is without RoPE. So no array's scale is taken to
# be less than this share of the largest of its kind in the stage.
_LEAST_SHARE = 0.1
_MOST_GROWTH = 1000  # rounding is not expected to leave the result of a pass more than this many tolerances off


class _Worst(NamedTuple):
    error: float
    part: str


_Lookup: TypeAlias = Callable[[str, str], _Worst | None]


class _Meter(Outcome):
    """Listens to a side, and keeps each array's error. If it `feeds`, the side goes on with the recording's arrays."""

    def __init__(self, recording: Recording, *, feeds: bool) -> None:
        super().__init__()
        self.recording, self._feeds = recording, feeds
        self.errors: dict[tuple[str, str], dict[str, float]] = {}

    def hear(self, pass_name: str, stage: str, parts: Parts) -> Parts:
        recorded = self.recording.stages.get((pass_name, stage), {})
        if pass_name in self.recording.failures and not recorded.keys() >= parts.keys():
            return {}  # the other side did not get this far
        pairs = {name: (part, recorded[name]) for name, part in parts.items() if name in recorded}
        self.errors.setdefault((pass_name, stage), {}).update(dict.fromkeys(parts, math.inf) | _errors(pairs))
        return {name: pair[1] for name, pair in pairs.items() if self._feeds and not name.endswith(PARAMETER)}

    def worst(self, pass_name: str, stage: str) -> _Worst | None:
        """None if the side raised before this stage. An array that only one side has is infinitely off."""
        errors = self.errors.get((pass_name, stage), {})
        if pass_name not in self.failures:
            errors = dict.fromkeys(self.recording.stages.get((pass_name, stage), ()), math.inf) | errors
        return max((_Worst(error, part) for part, error in errors.items()), key=lambda w: w.error, default=None)


def _errors(pairs: dict[str, tuple[NDArray[Any], NDArray[Any]]]) -> dict[str, float]:
    scales = {name: max(map(scale_of, pair)) for name, pair in pairs.items()}  # of both, so that order does not matter

    def error(name: str, one: NDArray[Any], other: NDArray[Any]) -> float:
        # A bias's gradient is a sum of the arriving signal, so it is akin to the input's, however small x is.
        largest = max(s for each, s in scales.items() if _kind(each) == _kind(name) or name == "bias" + PARAMETER)
        return discrepancy(one, other, max(scales[name], _LEAST_SHARE * largest)).error

    return {name: error(name, one, other) for name, (one, other) in pairs.items() if one.shape == other.shape}


def _kind(part: str) -> tuple[str, bool]:
    """Which call of the stage a part is from, and whether it is a parameter's gradient."""
    return part.rpartition(": ")[0], part.endswith(PARAMETER)


def kind_of(stage: str) -> str:
    """Its name, with a star for each index."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", stage)


class Comparison:
    """Gathers a `Diff`, case by case. `dtype` is the narrower side's. The side that leads is the recorded one."""

    def __init__(
        self, a: str, b: str, dtype: str, passes: Sequence[str], limit: float | None, *, a_leads: bool
    ) -> None:
        self._sides, self.passes, self._a_leads = (a, b), passes, a_leads
        self._tolerances = {name: limit or tolerance(_TOLERANCE_OF.get(name, name), dtype) for name in passes}
        self._stages: list[StageDiff] = []
        self._failures: list[str] = []
        self._notes: list[str] = []
        self._outcome: DiffOutcome | None = None

    def add_live(self, case: str, recording: Recording, run_alone: Runner, run_fed: Runner) -> None:
        alone, fed = _Meter(recording, feeds=False), _Meter(recording, feeds=True)
        run_alone(alone)
        run_fed(fed)
        if recording.partial:
            self._pair_off(recording, fed)
        else:
            self._check_stages(fed)
        self._add(case, recording, alone, fed, fed.worst)

    def add_recorded(self, case: str, recording: Recording, other: Recording, replays: Sequence[Runner]) -> None:
        """`replays` are two runs on a third side, to be fed with each recording; or none."""
        between = _Meter(recording, feeds=False)
        between.skipped, between.failures = other.skipped, other.failures
        for (pass_name, stage), parts in other.stages.items():
            between.hear(pass_name, stage, parts)
        meters = [_Meter(each, feeds=True) for each in (recording, other)]
        for replay, meter in zip(replays, meters, strict=False):
            replay(meter)
            self._check_stages(meter)
        if not replays:
            self._check_stages(between)

        def isolate(pass_name: str, stage: str) -> _Worst | None:
            """A stage is to blame as far as the recordings differ in it, and one of them is off by itself."""
            apart = between.worst(pass_name, stage)
            off = max(filter(None, (meter.worst(pass_name, stage) for meter in meters)), default=None)
            return None if apart is None or off is None else min(apart, off)

        self._add(case, recording, between, between, isolate if replays else None)

    def add_outcome(self, leader: Prediction, follower: Prediction, costs: Mapping[str, float]) -> None:
        a, b = (leader, follower) if self._a_leads else (follower, leader)
        self._outcome = compare_predictions(a, b, costs)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def result(self) -> Diff:
        failures, notes = (tuple(dict.fromkeys(lines)) for lines in (self._failures, self._notes))
        return Diff(*self._sides, tuple(self._stages), failures, notes, self._outcome)

    def _add(self, case: str, recording: Recording, alone: _Meter, fed: _Meter, isolate: _Lookup | None) -> None:
        outcomes = (recording, alone, fed)
        self._failures += [line for each in outcomes for line in each.failure_lines(case, self.passes)]
        skipped = {name: why for each in outcomes for name, why in each.skipped.items() if name in self.passes}
        if case in ("module", "model"):
            self._notes += [f"The {name} pass was not compared: {why}." for name, why in skipped.items()]
        finite, first = True, len(self._stages)
        for (pass_name, stage), parts in recording.stages.items():
            if pass_name not in self.passes or pass_name in skipped:
                continue
            effect = alone.worst(pass_name, stage)
            if (worst := effect if isolate is None else isolate(pass_name, stage)) is None:
                continue
            errors = None if effect is None else effect.error, None if isolate is None else worst.error
            self._stages.append(StageDiff(case, pass_name, stage, worst.part, *errors, self._tolerances[pass_name]))
            if finite and not (finite := all(np.isfinite(p).all() for p in parts.values())) and worst.error < math.inf:
                self.note(f"Both sides have NaN or infinity from {stage} on, in the {pass_name} pass of {case}.")
        self._check_effects(self._stages[first:])

    def _check_effects(self, stages: Sequence[StageDiff]) -> None:
        """Feeding a side replaces its arrays, which hides a kernel that reuses or overwrites an earlier result."""
        if not all(stage.ok for stage in stages):
            return
        judged = [stage for stage in stages if not stage.pass_name.startswith("relevance")]  # that is ill-conditioned
        far = [stage for stage in judged if (stage.propagated or 0.0) > _MOST_GROWTH * stage.tolerance]
        if end := next((stage for stage in far if stage.stage in ENDS), None):
            start = next(stage for stage in far if stage.pass_name == end.pass_name)
            self._failures.append(
                f"{end.case}, {end.pass_name} pass: no stage differs in isolation, yet the sides part from "
                f"{start.stage} on and end {end.propagated:.1e} apart; a kernel may reuse or overwrite an array, or "
                "this input may amplify rounding"
            )

    def _pair_off(self, recording: Recording, meter: _Meter) -> None:
        """Keep the stages that both sides have, and name the others."""
        if alone := [
            stage for each, stage in meter.errors if each == "forward" and (each, stage) not in recording.stages
        ]:
            self.note(
                f"These stages have no counterpart and are left out ({len(alone)} in all), so a fault in one is blamed "
                f"on the next: {', '.join(dict.fromkeys(map(kind_of, alone)))}."
            )
        recording.stages = {key: recording.stages[key] for key in meter.errors if key in recording.stages}

    def _check_stages(self, meter: _Meter) -> None:
        for name in ("forward", "inference", "decode"):
            if name not in self.passes or name in meter.failures or name in meter.recording.failures:
                continue
            if unpaired := [stage for each, stage in meter.errors.keys() ^ meter.recording.stages if each == name]:
                raise ConfigError(
                    f"the sides do not belong together: only one has the stage {min(unpaired)} in the {name} pass; "
                    "were they made from the same module, by the same release of headwise?"
                )
