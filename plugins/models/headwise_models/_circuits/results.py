"""The scores of a model's parts, and a circuit drawn from them. Both are plain data."""

import heapq
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from headwise import FileError, FormatError, MissingFileError
from headwise.checks import whole_number
from headwise.services import PathLike, replacing
from headwise_models._explaining.scores import Floats
from headwise_models._explaining.showing import views

FORMAT, FORMAT_VERSION = "headwise circuit", 1
_SETTINGS: dict[str, Any] = {"model": str, "of": str, "method": str, "steps": int | None, "prompts": int}
_SETTINGS |= dict.fromkeys(("m_clean", "m_corrupt"), float | int)
_WRITER = r"input|a\d{1,9}\.h\d{1,9}|m\d{1,9}"
_NAMES = {
    "nodes": re.compile(_WRITER),
    "edges": re.compile(rf"({_WRITER})->(logits|m\d{{1,9}}|a\d{{1,9}}\.h\d{{1,9}}<[qkv]>)"),
    "neurons": re.compile(r"m\d{1,9}\.n\d{1,9}"),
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


class _Stored:
    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _rebuilt(cls, stored: Mapping[str, Any]) -> Self:
        raise NotImplementedError

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
            raise FormatError(f"these are not the scores of a circuit: they do not have the format {FORMAT!r}")
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise FormatError(
                f"the scores have format version {version!r}, and this headwise reads versions up to {FORMAT_VERSION}; "
                "upgrade headwise"
            )
        try:
            return cls._rebuilt(stored)
        except KeyError as error:
            raise FormatError(f"the stored {cls.__name__.lower()} has no {error.args[0]}") from None
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"the stored {cls.__name__.lower()} is damaged: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write `to_dict` as JSON, atomically."""
        with replacing(path) as draft:
            draft.write_text(json.dumps(self.to_dict()) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote, or what `headwise circuit --json` printed."""
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
            raise kind(f"cannot read {path}: {error.strerror or error}") from error
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not JSON, or is cut short: {error}") from None
        return cls.from_dict(stored)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Scores(_Stored, Mapping[str, float]):
    """From the name of each part to the fall in the metric when it alone is corrupt, or to an estimate of that.

    Attributes:
        of, method, steps: as `attribute` took them. Only "integrated" has steps.
        prompts: how many rows the task has.
        m_clean, m_corrupt: the metric on its clean prompts and on its corrupt ones.
    """

    model: str
    of: str
    method: str
    steps: int | None
    prompts: int
    m_clean: float
    m_corrupt: float
    _by_name: dict[str, float]

    def __getitem__(self, name: str) -> float:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        strongest = ", ".join(f"{name} {score:+.3f}" for name, score in self.top(3))
        return f"<Scores of {len(self):,} {self.of} by {self.method!r}: {strongest}>"

    def top(self, count: int = 10) -> list[tuple[str, float]]:
        """The names and scores that are largest in absolute size, largest first."""
        return heapq.nlargest(whole_number("count", count, 0), self._by_name.items(), key=lambda pair: abs(pair[1]))

    def to_dict(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **settings, "scores": dict(self._by_name)}

    @classmethod
    def _rebuilt(cls, stored: Mapping[str, Any]) -> Self:
        for name, kind in _SETTINGS.items():
            if not isinstance(stored[name], kind):
                raise TypeError(f"{name} is {stored[name]!r:.40}")
        by_name = {name: _finite(score) for name, score in stored["scores"].items()}
        if stored["of"] not in _NAMES:
            raise ValueError(f"of is {stored['of']!r:.40}")
        if strangers := [name for name in by_name if not _NAMES[stored["of"]].fullmatch(name)]:
            raise ValueError(f"{strangers[0]!r:.40} is no name of {stored['of']}")
        return cls(**{name: stored[name] for name in _SETTINGS}, _by_name=by_name)


@dataclass(frozen=True, kw_only=True, eq=False)
class Circuit(_Stored):
    """The strongest parts of a model on a task, and how much of its behaviour they carry.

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

    def to_dict(self) -> dict[str, Any]:
        """`Scores.from_dict` reads it too."""
        return self.scores.to_dict() | {
            "top": [list(part) for part in self.parts],
            "faithfulness": {str(size): value for size, value in self.faithfulness.items()},
            "tokens": self.tokens,
            "attention": {name: weights.tolist() for name, weights in self.attention.items()},
        }

    def save_html(self, path: PathLike) -> None:
        """One page that needs no network: the circuit by layer, and its faithfulness against its size."""
        views().save_circuit_html(self, path)

    def save_png(self, path: PathLike) -> None:
        views().save_circuit_png(self, path)

    def _repr_html_(self) -> str:
        return str(views().circuit_html(self))

    @classmethod
    def _rebuilt(cls, stored: Mapping[str, Any]) -> Self:
        scores, tokens = Scores._rebuilt(stored), [str(token) for token in stored["tokens"]]
        if not stored["top"] or not tokens:
            raise ValueError("it has no parts or no tokens")
        return cls(
            scores=scores,
            parts=[(name, scores[name]) for name, _ in stored["top"]],
            faithfulness={whole_number("size", int(n)): _finite(share) for n, share in stored["faithfulness"].items()},
            tokens=tokens,
            attention={name: np.array(w, float).reshape(-1, len(tokens)) for name, w in stored["attention"].items()},
        )


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    return float(value)
