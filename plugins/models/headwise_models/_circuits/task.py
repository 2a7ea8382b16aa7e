"""Pairs of prompts, with the tokens whose logits are compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise_models._engines.base import Seed
from headwise_models._errors import PromptError
from headwise_models._heads.base import ScoreRequest
from headwise_models._pipeline import Pipeline
from headwise_models._processors.text import Prompt
from headwise_models._running.forward import scores


@dataclass(frozen=True, eq=False)
class Task:
    """Lists of one length. The metric is the mean, over the rows, of the target's logit minus the contrast's.

    Args:
        clean: prompts on which the model does the task.
        corrupt: for each, a prompt of as many tokens on which it should not.
        target, contrast: ids, or texts of one token. Where there is no contrast, the mean logit stands for it.
        places: what an error calls each row, such as its line in a file.
    """

    clean: Sequence[Prompt]
    corrupt: Sequence[Prompt]
    target: Sequence[int | str]
    contrast: Sequence[int | str | None] | None = None
    _: KW_ONLY
    places: Sequence[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("clean", "corrupt", "target", "contrast", "places"):
            if (given := getattr(self, name)) is None and name in ("contrast", "places"):
                continue
            entries = given.tolist() if hasattr(given, "tolist") else given
            if isinstance(entries, str | bytes | Mapping | set) or not hasattr(entries, "__len__"):
                raise ConfigError(f"Task: {name} must be a list with an entry for each row, got {given!r:.80}")
            object.__setattr__(self, name, tuple(entries))
            if len(entries) != len(self):
                raise ConfigError(f"Task: {name} has {len(entries)} entries, and clean has {len(self)}")
        if not len(self):
            raise ConfigError("Task: clean is empty; a task needs at least one row")

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        return f"<Task of {len(self)} rows, the first {self.clean[0]!r:.80}>"


class Pair(NamedTuple):
    """A checked row."""

    clean: NDArray[np.int64]
    corrupt: NDArray[np.int64]
    target: int
    contrast: int | None

    @property
    def tail(self) -> int:
        """How many tokens there are from the first that differs, and at least one. Nothing before them can change."""
        differing = np.flatnonzero(self.clean != self.corrupt)
        return len(self.clean) - int(differing[0]) if differing.size else 1

    def seed(self, row: int, vocabulary: int) -> Seed:
        """What each logit counts for in the metric."""
        weights = np.zeros(vocabulary, np.float32)
        weights[self.target] = 1
        if self.contrast is not None:
            weights[self.contrast] = -1
        return Seed(row, -1, weights, self.contrast is None)


def checked(task: Task, pipeline: Pipeline) -> list[Pair]:
    """A target that has two spellings takes the one that is likelier after the clean prompt."""
    if not isinstance(task, Task):
        raise ConfigError(f"task must be a Task(clean, corrupt, target, contrast), got {task!r:.80}")
    rows = []
    for row, given in enumerate(
        zip(task.clean, task.corrupt, task.target, task.contrast or [None] * len(task), strict=True)
    ):
        try:
            rows.append(_checked_row(pipeline, *given))
        except PromptError as error:
            place = f"row {row} of the task, counting from 0" if task.places is None else task.places[row]
            raise PromptError(f"{place}: {error}") from None
    unsure = [request for request, _ in rows if len(request.targets) > 1 or len(request.contrasts) > 1]
    chosen = {score.request: (score.target_id, score.contrast_id) for score in scores(pipeline, unsure)}
    return [
        Pair(
            np.array(r.inputs[0].input_ids),
            np.array(ids),
            *chosen.get(r, (r.targets[0], next(iter(r.contrasts), None))),
        )
        for r, ids in rows
    ]


def _checked_row(
    pipeline: Pipeline, clean: Prompt, corrupt: Prompt, target: Any, contrast: Any
) -> tuple[ScoreRequest, list[int]]:
    inputs = []
    for name, prompt in (("clean", clean), ("corrupt", corrupt)):
        try:
            inputs.append(pipeline.process(prompt))
        except PromptError as error:
            raise PromptError(f"in {name}, {error}") from None
    ours, theirs = (each.tokens for each in inputs)
    if len(ours.ids) != len(theirs.ids):
        differing = (i for i, (a, b) in enumerate(zip(ours.ids, theirs.ids, strict=False)) if a != b)
        start = next(differing, min(map(len, inputs)))
        raise PromptError(
            f"the clean prompt has {len(ours.ids)} tokens and the corrupt one {len(theirs.ids)}, but they must have as "
            f"many; they part at {ours.texts[start : start + 4]} and {theirs.texts[start : start + 4]}"
        )
    if target is None:
        raise PromptError("target must be a token id or the text of one token, got None")
    return pipeline.head.request(inputs[0], target=target, contrast=contrast), theirs.ids


def batches(pairs: Sequence[Pair], most_tokens: int, most_tail_tokens: int) -> Iterator[list[Pair]]:
    """Rows of like size together. Pads count towards both limits, and one row is a batch however long it is."""
    batch: list[Pair] = []
    length = tail = 0
    for pair in sorted(pairs, key=lambda pair: (pair.tail, len(pair.clean))):
        length, tail = max(length, len(pair.clean)), pair.tail
        if batch and ((len(batch) + 1) * length > most_tokens or (len(batch) + 1) * tail > most_tail_tokens):
            yield batch
            batch, length = [], len(pair.clean)
        batch.append(pair)
    yield batch
