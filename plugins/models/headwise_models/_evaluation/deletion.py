"""Deletes the parts of a prompt, and follows the score."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headwise_models._arrays import Flags, Floats
from headwise_models._evaluation.samples import Sample
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._running.forward import scores

DELETIONS = ("zero", "remove")
_ROWS = 256  # versions of a prompt that exist at once


def deleted_parts(values: Floats, deletable: Flags, fractions: Floats) -> Flags:
    """(2, fractions, parts): what is gone at each step, with the highest values deleted first, and then the lowest."""
    places = np.flatnonzero(deletable)
    falling = places[np.argsort(-values[places], kind="stable")]
    turn = np.full((2, len(values)), len(values))
    turn[0, falling] = turn[1, falling[::-1]] = np.arange(len(places))
    counts = np.floor(np.round(fractions * len(places), 9) + 0.5)  # to the nearest part, and a half goes up
    return np.asarray(turn[:, None, :] < counts[:, None])


def scores_without(sample: Sample, score: Score, deleted: Flags, deletion: str) -> Floats:
    """The score for each row of `deleted`, (..., parts). Methods often agree on a row, which then runs once."""
    distinct, back = np.unique(deleted.reshape(-1, deleted.shape[-1]), axis=0, return_inverse=True)
    found, to_run = np.full(len(distinct), score.value), np.flatnonzero(distinct.any(axis=1))
    for start in range(0, len(to_run), _ROWS):
        inputs, plan = sample.without(distinct[rows := to_run[start : start + _ROWS]], deletion)
        found[rows] = [each.value for each in scores(sample.pipeline, same_score(score, inputs), kind_of(score), plan)]
    return found[back].reshape(deleted.shape[:-1])


def same_score(score: Score, inputs: Sequence[ModelInput]) -> list[ScoreRequest]:
    """Requests for the same target and contrast on other inputs, whatever the model predicts for those."""
    contrasts = () if score.contrast_id is None else (score.contrast_id,)
    return [replace(score.request, inputs=(x,), targets=(score.target_id,), contrasts=contrasts) for x in inputs]


def kind_of(score: Score) -> str | None:
    """The `score=` option that gives it again."""
    return score.kind if score.contrast_id is None else None
