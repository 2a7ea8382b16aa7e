"""What the results of a dataset add up to: accuracy, mistakes, and the strongest words."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from headwise import ConfigError
from headwise_models._report import sentences
from headwise_models._report.view import Report
from headwise_models._report.wording import counted, listed, quoted
from headwise_models._results.explanation import BaseExplanation, Explanation
from headwise_models._text.labels import folded

Words: TypeAlias = list[tuple[str, float]]
_LISTED = 10
_MOST_WORDS = 12
_MOST_PEAKS = 10
_TOKENS_BEFORE = 8  # a peak's own
_WORTH_NAMING = 0.25  # of the strongest word's strength


def stored_evidence(result: Mapping[str, Any]) -> BaseExplanation:
    """Results from before `is_template` get one: a token that is not in the prompt was not the user's."""
    e: BaseExplanation = Explanation.from_dict(result)
    if e.is_template is None and isinstance(prompt := result.get("prompt"), str):
        return replace(e, is_template=np.array([token.strip() not in prompt for token in e.tokens]))
    return e


def leading_words(e: BaseExplanation) -> tuple[Words, Words]:
    report = Report(e)
    return report.leaders(report.whole)


class _Prediction(NamedTuple):
    """What is needed to tell whether a row was right."""

    row: int
    text: str
    cell: Any


class Labelled(NamedTuple):
    label: str
    prediction: str
    is_right: bool


class StrongWord(NamedTuple):
    """A word that is among the leaders of so many `rows`, on the side that the sign of its `strength` gives."""

    text: str
    strength: float
    rows: int
    first_row: int


class Peak(NamedTuple):
    """An activation's value in a row, with the `token` that it was read at and the text `before` that."""

    value: float
    row: int
    before: str
    token: str


@dataclass
class Subject:
    """The `rows` that explain one target. `words` has, by text and side, a relevance, a count of rows and the first."""

    rows: int = 0
    words: dict[tuple[str, bool], tuple[float, int, int]] = field(default_factory=dict)

    def add(self, row: int, leaders: Words) -> None:
        self.rows += 1
        for key, value in {(text.lower(), value > 0): value for text, value in sorted(leaders, key=_size)}.items():
            total, count, first = self.words.get(key, (0.0, 0, row))
            self.words[key] = total + value, count + 1, first

    def strongest(self) -> tuple[list[StrongWord], list[StrongWord]]:
        """The words toward it, and those away from it.

        A word's strength is its mean relevance where it leads, as if it had also led some rows with none. So neither a
        word that is common and weak comes first, nor one that is strong once.
        """
        found = []
        for (text, is_toward), (total, count, first) in self.words.items():
            other, other_count, _ = self.words.get((text, not is_toward), (0.0, 0, 0))
            if abs(total) > abs(other):
                strength = (total + other) / (count + other_count + self.rows**0.5 / 2)
                found.append(StrongWord(text, strength, count, first))
        found.sort(key=lambda word: -abs(word.strength))
        named = [word for word in found if abs(word.strength) >= _WORTH_NAMING * abs(found[0].strength)]
        return [w for w in named if w.strength > 0][:_MOST_WORDS], [w for w in named if w.strength < 0][:_MOST_WORDS]


class Tally:
    """Attributes:
    subjects: by what is explained, as it is named in a sentence.
    peaks: if an activation is explained, the rows in which it is highest, from the highest down.
    """

    def __init__(self) -> None:
        self.subjects, self.models = defaultdict[str, Subject](Subject), dict[str, None]()
        self._predictions = list[_Prediction]()  # of each row that has a label
        self._names, self._ids = dict[str, str](), dict[int, str]()  # labels that were seen, by their folded names
        self._are_labels = self._has_all_labels = False
        self.peaks, self.activations = list[Peak](), dict[str, None]()

    def add(self, row: int, report: Report, label: Any) -> None:
        e, (toward, away) = report.evidence, report.leaders(report.whole)
        self.models[report.caption] = None
        self.subjects[sentences.subject_name(e)].add(row, toward + away)
        if isinstance(e, Explanation) and e.target_kind == "activation":
            at, self.activations[e.target] = e.at[0] if e.at else len(e.tokens) - 1, None
            peak = Peak(e.score, row, "".join(e.tokens[:at][-_TOKENS_BEFORE:]), "".join(e.tokens[at : at + 1]))
            self.peaks = heapq.nlargest(_MOST_PEAKS, [*self.peaks, peak], key=lambda each: each.value)
        unlabelled = ("", "-1") if getattr(e, "target_kind", "") == "label" and "-1" not in _names(e) else ("",)
        if label is not None and str(label).strip() not in unlabelled:
            self._note(row, e, label)

    def labels(self) -> tuple[dict[int, Labelled], list[str]]:
        """By row, its label and whether the model agrees; and notes on how the labels were read."""
        read, numbers, unknown = {}, dict[int, str](), Counter[str]()
        for row, prediction, cell in self._predictions:
            text = str(cell).strip()
            name, number = self._names.get(folded(text)), _whole_number(cell)
            if name is None and number in self._ids and (self._are_labels or self._ids[number] == f"<{number}>"):
                name = numbers[number] = self._ids[number]
            if name is None and self._are_labels:
                unknown[text] += 1
            read[row] = Labelled(name or text, prediction, folded(name or text) == folded(prediction))
        ours, given = _some(dict.fromkeys(self._names.values())), {_whole_number(p.cell) for p in self._predictions}
        if self._has_all_labels and numbers and 0 not in given and len(self._names) in given:
            raise ConfigError(f"the label column seems to count from 1, but the model counts {ours} from 0; use names")
        if read and unknown.total() == len(read) and (self._has_all_labels or not _are_numbers(unknown)):
            are = "are" if self._has_all_labels else "include"
            raise ConfigError(f"the label column holds {_some(unknown)}, but the model's labels {are} {ours}")
        notes = []
        if numbers and self._are_labels:
            meanings = listed([f"{number} is {quoted(name)}" for number, name in sorted(numbers.items())[:_LISTED]])
            notes.append(f"Numbers are read as the model's own indices: {meanings}.")
        if unknown:
            whose = "of the model's" if self._has_all_labels else "that these results name"
            rows = counted(unknown.total(), "row")
            notes.append(f"Counted as mistakes: {rows} with no label {whose}, but {_some(unknown)}.")
        return read, notes

    def _note(self, row: int, e: BaseExplanation, label: Any) -> None:
        if not isinstance(e, Explanation) or sentences.is_number(e):
            what = "scores" if isinstance(e, Explanation) else "whole answers"
            raise ConfigError(f"a label is compared with a predicted label, token or span, and these explain {what}")
        self._predictions.append(_Prediction(row, e.prediction.strip(), label))
        self._are_labels = e.target_kind == "label"
        self._has_all_labels = self._are_labels and 0 < len(e.rivals) < 5
        self._ids |= {e.prediction_id: e.prediction, e.target_id: e.target}
        if self._are_labels and len(e.rivals) == 1 and e.target_id < 2:
            self._ids[1 - e.target_id] = e.rivals[0][0]
        for name in (e.prediction, e.target, *(name for name, _ in e.rivals if self._are_labels)):
            self._names.setdefault(folded(name), name.strip())


def _size(word: tuple[str, float]) -> float:
    return abs(word[1])


def _are_numbers(cells: Iterable[str]) -> bool:
    return all(_whole_number(cell) >= 0 for cell in cells)


def _names(e: Any) -> list[str]:
    return [e.target, *(name for name, _ in e.rivals)]


def _whole_number(cell: Any) -> int:
    """-1 if it is none. A table that went through pandas or a spreadsheet may say 1.0 or TRUE."""
    text = str(cell).strip().lower().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 20 else {"false": 0, "true": 1}.get(text, -1)


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return listed([*map(quoted, names[:_LISTED]), *[f"{len(names) - _LISTED} more"] * (len(names) > _LISTED)])
