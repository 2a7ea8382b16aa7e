"""Pairs of prompts, with the tokens whose logits are compared."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise_models._errors import PromptError
from headwise_models._text.prompts import Prompt, Vocabulary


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


def checked(task: Task, vocabulary: Vocabulary) -> list[Pair]:
    if not isinstance(task, Task):
        raise ConfigError(f"task must be a Task(clean, corrupt, target, contrast), got {task!r:.80}")
    pairs, hint = [], None
    for row, given in enumerate(
        zip(task.clean, task.corrupt, task.target, task.contrast or [None] * len(task), strict=True)
    ):
        place = f"row {row} of the task, counting from 0" if task.places is None else task.places[row]
        try:
            pairs.append(_pair(vocabulary, *given))
        except PromptError as error:
            raise PromptError(f"{place}: {error}") from None
        if hint is None and (glued := _glued(given[0], *given[2:])):
            hint = f"{place}: {glued!r} has no space before it, so it is taken as the rest of the prompt's last word"
    if hint is not None:
        warnings.warn(f"{hint}. In a file, quotes keep a cell's leading space", stacklevel=4)
    return pairs


def _pair(vocabulary: Vocabulary, clean: Prompt, corrupt: Prompt, target: Any, contrast: Any) -> Pair:
    rows = []
    for name, prompt in (("clean", clean), ("corrupt", corrupt)):
        try:
            rows.append(np.array(vocabulary.prompt(prompt).ids, np.int64))
        except PromptError as error:
            raise PromptError(f"in {name}, {error}") from None
    if len(rows[0]) != len(rows[1]):
        start = next((i for i, (a, b) in enumerate(zip(*rows, strict=False)) if a != b), min(map(len, rows)))
        ours, theirs = (vocabulary.texts(ids[start : start + 4].tolist(), ids[:start].tolist()) for ids in rows)
        raise PromptError(
            f"the clean prompt has {len(rows[0])} tokens and the corrupt one {len(rows[1])}, but they must have as "
            f"many; they part at {ours} and {theirs}"
        )
    target_id = vocabulary.token("target", target)
    contrast_id = None if contrast is None else vocabulary.token("contrast", contrast)
    if target_id == contrast_id:
        raise PromptError(f"contrast must differ from the target, but both are the token {target_id}")
    return Pair(rows[0], rows[1], target_id, contrast_id)


def _glued(prompt: Prompt, *tokens: Any) -> str | None:
    """A word that would run on from the prompt's last, as when a spreadsheet has dropped its leading space."""
    if not (isinstance(prompt, str) and prompt[-1].isascii() and prompt[-1].isalpha()):
        return None
    return next((t for t in tokens if isinstance(t, str) and len(t) > 1 and t.isascii() and t.isalpha()), None)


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
