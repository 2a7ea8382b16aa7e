"""What the results of a dataset add up to: accuracy, mistakes, and the words that lead most often."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from headwise import ConfigError
from headwise_models._explaining.explanation import Evidence, Explanation
from headwise_models._report import sentences
from headwise_models._report.view import Report
from headwise_models._report.wording import counted, listed, quoted
from headwise_models._text.labels import folded

Words: TypeAlias = list[tuple[str, float]]
_LISTED = 10


def stored_evidence(result: Mapping[str, Any]) -> Evidence:
    """Results from before `is_template` get one: a token that is not in the prompt was not the user's."""
    e: Evidence = Explanation.from_dict(result)
    if e.is_template is None and isinstance(prompt := result.get("prompt"), str):
        return replace(e, is_template=np.array([token.strip() not in prompt for token in e.tokens]))
    return e


def leading_words(e: Evidence) -> tuple[Words, Words]:
    report = Report(e)
    return report.leaders(report.whole)


class Verdict(NamedTuple):
    """What is needed to tell whether a row was right."""

    row: int
    prediction: str
    prediction_id: int
    cell: Any


@dataclass
class Pushes:
    """In how many of a target's `rows` each word was among the leaders for it, and against it."""

    rows: int
    toward: Counter[str]
    away: Counter[str]


class Tally:
    """Attributes:
    pushes: by what is explained, as it is named in a sentence.
    verdicts: for each row that has a label.
    """

    def __init__(self) -> None:
        self.pushes = defaultdict[str, Pushes](lambda: Pushes(0, Counter(), Counter()))
        self.verdicts, self.models = list[Verdict](), dict[str, None]()
        self._names, self._ids = dict[str, str](), dict[int, str]()  # labels that were seen, by their folded names
        self._are_labels = self._has_all_labels = False

    def add(self, row: int, report: Report, label: Any) -> tuple[str, list[str], list[str]]:
        """Return what the row explains, and its leading words each way."""
        e, subject = report.evidence, sentences.subject_name(report.evidence)
        toward, away = ([*dict.fromkeys(text.lower() for text, _ in side)] for side in report.leaders(report.whole))
        self.models[report.caption], pushes = None, self.pushes[subject]
        pushes.rows += 1
        pushes.toward.update(toward)
        pushes.away.update(away)
        unlabelled = ("", "-1") if getattr(e, "target_kind", "") == "label" and "-1" not in _names(e) else ("",)
        if label is not None and str(label).strip() not in unlabelled:
            self._note(row, e, label)
        return subject, toward, away

    def labels(self) -> tuple[dict[int, tuple[str, bool]], list[str]]:
        """By row, its label and whether the model agrees; and notes on how the labels were read."""
        read, numbers, strangers = {}, dict[int, str](), Counter[str]()
        for verdict in self.verdicts:
            text = str(verdict.cell).strip()
            name, number = self._names.get(folded(text)), _whole_number(verdict.cell)
            if name is None and number in self._ids and (self._are_labels or self._ids[number] == f"<{number}>"):
                name = numbers[number] = self._ids[number]
            if name is None and self._are_labels:
                strangers[text] += 1
            read[verdict.row] = name or text, folded(name or text) == folded(verdict.prediction)
        ours, given = _some(dict.fromkeys(self._names.values())), {_whole_number(v.cell) for v in self.verdicts}
        if self._has_all_labels and numbers and 0 not in given and len(self._names) in given:
            raise ConfigError(f"the label column seems to count from 1, but the model counts {ours} from 0; use names")
        if read and strangers.total() == len(read) and self._has_all_labels:
            raise ConfigError(f"the label column holds {_some(strangers)}, but the model's labels are {ours}")
        notes = []
        if numbers and self._are_labels:
            meanings = listed([f"{number} is {quoted(name)}" for number, name in sorted(numbers.items())[:_LISTED]])
            notes.append(f"Numbers are read as the model's own indices: {meanings}.")
        if strangers:
            whose = "of the model's" if self._has_all_labels else "that these results name"
            rows = counted(strangers.total(), "row")
            notes.append(f"Counted as mistakes: {rows} with no label {whose}, but {_some(strangers)}.")
        return read, notes

    def _note(self, row: int, e: Evidence, label: Any) -> None:
        if not isinstance(e, Explanation) or sentences.is_number(e):
            what = "scores" if isinstance(e, Explanation) else "whole answers"
            raise ConfigError(f"a label is compared with a predicted label, token or span, and these explain {what}")
        self.verdicts.append(Verdict(row, e.prediction.strip(), e.prediction_id, label))
        self._are_labels = e.target_kind == "label"
        self._has_all_labels = self._are_labels and 0 < len(e.rivals) < 5
        self._ids |= {e.prediction_id: e.prediction, e.target_id: e.target}
        if self._are_labels and len(e.rivals) == 1 and e.target_id < 2:
            self._ids[1 - e.target_id] = e.rivals[0][0]
        for name in (e.prediction, e.target, *(name for name, _ in e.rivals if self._are_labels)):
            self._names.setdefault(folded(name), name.strip())


def _names(e: Any) -> list[str]:
    return [e.target, *(name for name, _ in e.rivals)]


def _whole_number(cell: Any) -> int:
    """-1 if it is none. A table that went through pandas or a spreadsheet may say 1.0 or TRUE."""
    text = str(cell).strip().lower().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 20 else {"false": 0, "true": 1}.get(text, -1)


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return listed([*map(quoted, names[:_LISTED]), *[f"{len(names) - _LISTED} more"] * (len(names) > _LISTED)])
