"""What a generation's settings do to the logits before a token is chosen, in transformers' order."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from headwise import ConfigError

_Scores = NDArray[np.floating[Any]]


class LogitsProcessor:
    """For `count` tokens after the `start` ids. `source` is what an encoder read; for a decoder alone, the prompt."""

    def __init__(
        self, settings: Mapping[str, Any], start: int, count: int, source: Sequence[int], ends: Collection[int]
    ) -> None:
        self._settings, self._start, self._count, self._source, self._ends = settings, start, count, source, ends
        banned = {ids: -np.inf for ids in settings.get("bad_words_ids", ()) if len(ids) > 1 or ids[0] not in ends}
        self._biases, self._bans = _Biases(settings.get("sequence_bias", {})), _Biases(banned)
        least_new = settings.get("min_new_tokens")
        self._least = settings.get("min_length", 0) if least_new is None else start + least_new
        self._first = start + (start == 1 and bool(settings.get("forced_bos_token_id")))  # where a choice is first free

    def __call__(self, logits: _Scores, ids: Sequence[int], *, may_be_empty: bool = False) -> _Scores:
        """The scores of the token after `ids`. One beam among several `may_be_empty`: it then ends there."""
        get, scores, length = self._settings.get, logits.copy(), len(ids)
        self._biases.add(scores, ids)
        _penalise(scores, self._source, 1 / get("encoder_repetition_penalty", 1.0))
        _penalise(scores, ids, get("repetition_penalty", 1.0))
        _ban_repeats(scores, ids, ids, get("no_repeat_ngram_size", 0))
        _ban_repeats(scores, ids, self._source, get("encoder_no_repeat_ngram_size", 0))
        self._bans.add(scores, ids)
        if length < self._least:
            scores[_within(scores, self._ends)] = -np.inf
        for key, place in (("forced_bos_token_id", 1), ("forced_eos_token_id", self._start + self._count - 1)):
            if length == place and get(key):
                scores[:] = -np.inf
                scores[get(key)] = 0
        after, factor = get("exponential_decay_length_penalty", (self._count, 1.0))
        if (late := length - self._start - after) > 0:
            ends = [end for end in _within(scores, self._ends) if np.isfinite(scores[end]) and scores[end]]
            with np.errstate(over="ignore"):
                grown = scores[ends] + np.abs(scores[ends]) * (np.float64(factor) ** late - 1)
            scores[ends] = np.minimum(grown, np.finfo(scores.dtype).max)
        scores[_within(scores, get("suppress_tokens", ()))] = -np.inf
        if length == self._first:
            scores[_within(scores, get("begin_suppress_tokens", ()))] = -np.inf
        if scores.max() == -np.inf and not may_be_empty:
            named = ", ".join(key for key, value in self._settings.items() if value)
            raise ConfigError(f"the settings ({named}) leave no token to choose after {length - self._start} new ones")
        return scores


class _Biases:
    """Each sequence's bias goes to its last token, when the text ends with its other tokens."""

    def __init__(self, biases: Mapping[tuple[int, ...], float]) -> None:
        self._after = defaultdict[tuple[int, ...], dict[int, float]](dict)
        for (*before, last), bias in biases.items():
            self._after[tuple(before)][last] = bias
        self._lengths = sorted({len(before) for before in self._after})

    def add(self, scores: _Scores, ids: Sequence[int]) -> None:
        for length in self._lengths:
            if length <= len(ids) and (found := self._after.get(tuple(ids[len(ids) - length :]))):
                scores[list(found)] += np.array(list(found.values()), scores.dtype)


def _penalise(scores: _Scores, ids: Sequence[int], penalty: float) -> None:
    """Keskar et al. 2019, with a negative score multiplied so that it falls too."""
    if penalty != 1:
        seen = np.unique(ids)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _ban_repeats(scores: _Scores, ids: Sequence[int], text: Sequence[int], size: int) -> None:
    """Ban each token with which `ids` would end in `size` tokens that `text` has in a row."""
    if 0 < size <= min(len(text), len(ids) + 1):
        runs = sliding_window_view(np.array(text), size)
        scores[runs[(runs[:, :-1] == ids[len(ids) - size + 1 :]).all(axis=1), -1]] = -np.inf


def _within(scores: _Scores, ids: Collection[int]) -> list[int]:
    return [token for token in set(ids) if 0 <= token < len(scores)]
