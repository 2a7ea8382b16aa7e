"""Gathers a model's outcome from two sides. Whatever goes wrong here is a note: the stages give the verdict."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from headwise._diff.case import Case
from headwise._diff.compare import Comparison
from headwise._diff.outcome import Prediction
from headwise._diff.predicting import Predictor, prediction_of
from headwise._diff.recording import Recording
from headwise._diff.side import Side


def record_prediction(case: Case, side: Side, recording: Recording, most: int, note: Callable[[str], None]) -> None:
    if case.model is not None and "forward" not in recording.failures:
        with _noted(f"The outcome of {side.label} was not measured", note):
            recording.prediction = Predictor(case, case.model, side).predict(most)


def add_live_outcome(case: Case, recording: Recording, side: Side, comparison: Comparison) -> None:
    if case.model is None or (theirs := _recorded(case, recording, comparison)) is None:
        return
    with _noted(f"The outcome of {side.label} was not measured", comparison.note):
        predictor, costs = Predictor(case, case.model, side), {}
        own = predictor.predict(theirs)
        with _noted("The costs of the stages were not measured", comparison.note):
            costs = predictor.costs(recording, theirs, own)
            if not costs:
                comparison.note("No stage is given a cost: the logits differ only by rounding, or are not finite.")
        _add(theirs, own, costs, comparison)


def add_recorded_outcome(case: Case | None, leader: Recording, follower: Recording, comparison: Comparison) -> None:
    one, other = (_recorded(case, recording, comparison) for recording in (leader, follower))
    if one is None or other is None:
        comparison.note("The outcome was not compared: a trace does not hold it.")
    else:
        comparison.note("The costs of the stages were not measured: that needs a device as one side.")
        with _noted("The outcome was not compared", comparison.note):
            _add(one, other, {}, comparison)


def _add(leader: Prediction, follower: Prediction, costs: dict[str, float], comparison: Comparison) -> None:
    comparison.add_outcome(leader, follower, costs)
    if 0 < (count := len(leader.relevance.keys() & follower.relevance)) < len(leader.logits):
        comparison.note(
            f"Relevance was compared at {count} of {len(leader.logits)} positions; --explained sets how many."
        )


def _recorded(case: Case | None, recording: Recording, comparison: Comparison) -> Prediction | None:
    end = recording.stages.get(("forward", "(output)"), {}).get("output")
    if recording.prediction is not None or end is None or case is None or case.model is None:
        return recording.prediction
    comparison.note("An older trace gives the outcome only at the last position, and without relevance.")
    return prediction_of(case.model, end)


@contextmanager
def _noted(what: str, note: Callable[[str], None]) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        note(f"{what}: {type(error).__name__}: {error}.")
