"""Beam search, which chooses as transformers does."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headwise_models._generating.detokenizer import Detokenizer, NewToken
from headwise_models._generating.logits_processors import LogitsProcessor
from headwise_models._generating.loop import NextLogits


def beam_search(
    next_logits: NextLogits,
    start: Sequence[int],
    count: int,
    settings: Mapping[str, Any],
    processor: LogitsProcessor,
    text: Detokenizer,
    eos_ids: Collection[int],
) -> Iterator[NewToken]:
    """Yield the best sequence, once the search has ended. Its score is its log-probability over `length ** penalty`."""
    width, penalty, early = settings["num_beams"], settings.get("length_penalty", 1.0), settings.get("early_stopping")
    deadline = time.monotonic() + settings.get("max_time", float("inf"))
    beams, totals, finished = [list[int]()], np.zeros(1), list[tuple[float, list[int]]]()
    pending, parents = np.array([start]), None
    for length in range(1, count + 1):
        logs = _log_softmax(next_logits(pending, parents))
        scores = np.stack(
            [processor(row, [*start, *beam], may_be_empty=length > 1) for row, beam in zip(logs, beams, strict=True)]
        )
        scores = (_log_softmax(scores) if settings.get("renormalize_logits") else scores) + totals[:, None]
        is_over, going = length == count or time.monotonic() >= deadline, []
        # So many that `width` of them go on, even if every beam may end in every way.
        for rank, index in enumerate(_best(scores.ravel(), max(2, 1 + len(eos_ids)) * width)):
            parent, token = divmod(index, scores.shape[1])
            tokens, total = [*beams[parent], token], float(scores[parent, token])
            if not (is_over or token in eos_ids or text.would_stop(tokens)):
                going.append((parent, tokens, total))
            elif rank < width:
                finished.append((total / length**penalty, tokens))
        finished, going = sorted(finished, key=lambda each: -each[0])[:width], going[:width]
        if not going:
            break
        hoped = going[0][2] / (count if early == "never" and penalty > 0 else length) ** penalty
        if len(finished) == width and (early is True or hoped <= finished[-1][0]):
            break
        parents, beams = [parent for parent, *_ in going], [tokens for _, tokens, _ in going]
        totals, pending = np.array([total for *_, total in going]), np.array([beam[-1:] for beam in beams])
    best = finished[0][1] if finished else beams[0]
    for index, token in enumerate(best, 1):
        yield text.add(token, is_last=index == len(best), is_eos=token in eos_ids)


def _log_softmax(logits: Any) -> Any:
    wide = logits.astype(np.float64)
    wide -= np.nan_to_num(wide.max(axis=1, keepdims=True), neginf=0)
    return wide - np.log(np.maximum(np.exp(wide).sum(axis=1, keepdims=True), 1))


def _best(scores: Any, count: int) -> list[int]:
    """The indices of the highest scores that are possible at all, highest first."""
    leaders = np.sort(np.argpartition(-scores, min(count, len(scores) - 1))[:count])
    return [int(index) for index in leaders[np.argsort(-scores[leaders], kind="stable")] if scores[index] > -np.inf]
