"""The scores of a model's parts, and a circuit drawn from them."""

import heapq
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from headwise import ConfigError
from headwise._internal.checks import whole_number
from headwise._internal.services import PathLike
from headwise_models._arrays import Floats
from headwise_models._results.codec import Result
from headwise_models._results.views import HasPage, HasPlot

_FORMAT = "headwise circuit"
_WRITER = r"input|a\d{1,9}\.h\d{1,9}|m\d{1,9}"
_NAMES = {
    "nodes": re.compile(f"{_WRITER}|biases|edits"),
    "edges": re.compile(rf"({_WRITER})->(logits|m\d{{1,9}}|a\d{{1,9}}\.h\d{{1,9}}<[qkv]>)"),
    "neurons": re.compile(r"m\d{1,9}\.n\d{1,9}"),
    "layers": re.compile(r"layers\.\d{1,9}\.output"),
}


def ends_of(edge: str) -> tuple[str, str, str]:
    """An edge's writer, the node that reads it, and on which side: "q", "k", "v" or ""."""
    writer, _, reader = edge.partition("->")
    node, _, side = reader.partition("<")
    return writer, node, side.removesuffix(">")


def step_of(name: str) -> float:
    """It orders nodes and neurons as a run does."""
    if name in ("input", "logits"):
        return -1 if name == "input" else math.inf
    return 2 * int(name[1:].partition(".")[0]) + name.startswith("m")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Scores(Result, HasPage, HasPlot, Mapping[str, Any]):
    """From the name of each part to its patching effect: the fall in the metric when it alone is corrupt.

    Scores by token are arrays (L,), and have a heat map as their page and plot.

    Attributes:
        of, method, steps: as `attribute` took them. Only "integrated" has steps. `logit_attribution` gives "direct".
        prompts: how many rows the task has.
        m_clean, m_corrupt: the metric on its clean prompts and on its corrupt ones.
        tokens, corrupt_tokens, target, contrast: those of the task's first row.
    """

    model: str
    of: str
    method: str
    steps: int | None
    prompts: int
    m_clean: float
    m_corrupt: float
    scores: dict[str, float | Floats]
    tokens: list[str] = field(default_factory=list)
    corrupt_tokens: list[str] = field(default_factory=list)
    target: str | None = None
    contrast: str | None = None

    _noun: ClassVar[str] = "the scores of a circuit"
    _marks: ClassVar[tuple[str, ...]] = ("format", "scores")

    def __getitem__(self, name: str) -> Any:
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        strongest = ", ".join(f"{name} {_peak(score):+.3f}" for name, score in self.top(3))
        return f"<Scores of {len(self):,} {self.of} by {self.method!r}{', by token' * self.by_token}: {strongest}>"

    @property
    def by_token(self) -> bool:
        return isinstance(next(iter(self.scores.values()), None), np.ndarray)

    def top(self, count: int = 10) -> list[tuple[str, Any]]:
        """The names and scores that are largest in absolute size, largest first. By token, the largest counts."""
        size = (lambda pair: abs(_peak(pair[1]))) if self.by_token else (lambda pair: abs(pair[1]))
        return heapq.nlargest(whole_number("count", count, 0), self.scores.items(), key=size)

    def save_html(self, path: PathLike, **options: Any) -> None:
        self._check_by_token()
        super().save_html(path, **options)

    def save_png(self, path: PathLike, **options: Any) -> None:
        self._check_by_token()
        super().save_png(path, **options)

    def _repr_html_(self) -> str | None:  # type: ignore[override]
        return super()._repr_html_() if self.by_token else None

    def _check_by_token(self) -> None:
        if not self.by_token:
            raise ConfigError("only scores by token have a heat map; model.circuit(task) draws the others")

    def _to_stored(self) -> dict[str, Any]:
        return {"format": _FORMAT} | super()._to_stored()

    def _validated(self) -> Self:
        if self.of not in _NAMES:
            raise ValueError(f"of is {self.of!r:.40}")
        if strangers := [name for name in self if not _NAMES[self.of].fullmatch(name)]:
            raise ValueError(f"{strangers[0]!r:.40} is no name of {self.of}")
        if {np.shape(score) for score in self.values()} - {(len(self.tokens),) if self.by_token else ()}:
            raise ValueError("its scores are not all numbers, or all of one for each token")
        return self


@dataclass(frozen=True, kw_only=True, eq=False)
class Circuit(Result, HasPage, HasPlot):
    """The strongest parts of a model on a task, and how much of its behaviour they carry.

    Its JSON is that of its scores with more keys, so `Scores.from_dict` reads it too.

    Attributes:
        parts: their names and scores, strongest first.
        faithfulness: from a count of the strongest parts to their faithfulness. Neurons have none.
        tokens: those of the task's first clean prompt.
        attention: for each head among the parts, its weights on that prompt, (its last few tokens, all its tokens).
    """

    scores: Scores
    parts: list[tuple[str, float]] = field(repr=False)
    faithfulness: dict[int, float]
    tokens: list[str] = field(repr=False)
    attention: dict[str, Floats] = field(repr=False)

    _noun: ClassVar[str] = "a circuit"
    _marks: ClassVar[tuple[str, ...]] = Scores._marks

    def _to_stored(self) -> dict[str, Any]:
        own = {"top": self.parts, "faithfulness": self.faithfulness, "tokens": self.tokens, "attention": self.attention}
        return self.scores._to_stored() | own

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"scores": stored, "parts": stored["top"]}

    def _validated(self) -> Self:
        if not self.parts or not self.tokens or min(self.faithfulness, default=1) < 1:
            raise ValueError("it has no parts or no tokens, or a size below 1")
        attention = {name: weights.reshape(-1, len(self.tokens)) for name, weights in self.attention.items()}
        return replace(self, parts=[(name, self.scores[name]) for name, _ in self.parts], attention=attention)


def _peak(score: Any) -> float:
    return float(score[np.abs(score).argmax()] if isinstance(score, np.ndarray) else score)
