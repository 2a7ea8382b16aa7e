"""Greedy and sampled generation. It knows a network only as a function from new ids to the next token's logits."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from headwise_models._arrays import Floats, Integers
from headwise_models._generating.detokenizer import Detokenizer, NewToken
from headwise_models._generating.logits_processors import LogitsProcessor
from headwise_models._generating.sampling import Sampler


class NextLogits(Protocol):
    def __call__(self, ids: Integers, rows: Sequence[int] | None = None) -> Floats:
        """From the ids (N, new) that it has not seen yet to (N, vocabulary). Each goes on from its earlier row."""


def one_at_a_time(
    next_logits: NextLogits,
    start: Sequence[int],
    count: int,
    settings: Mapping[str, Any],
    processor: LogitsProcessor,
    sampler: Sampler,
    text: Detokenizer,
    eos_ids: Collection[int],
) -> Iterator[NewToken]:
    """Yield up to `count` tokens that follow `start`."""
    ids, pending, deadline = list(start), list(start), time.monotonic() + settings.get("max_time", float("inf"))
    for remaining in reversed(range(count)):
        token = sampler.choose(processor(next_logits(np.array([pending]))[0], ids))
        is_last = not remaining or token in eos_ids or time.monotonic() >= deadline
        yield text.add(token, is_last=is_last, is_eos=token in eos_ids)
        if is_last or text.has_stopped:
            return
        ids.append(token)
        pending = [token]
