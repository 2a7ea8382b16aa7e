"""The results of a dataset as one page, and in a few sentences. Totals are over all rows; the page shows some."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from headwise import FormatError
from headwise._internal.services import printable
from headwise_models._report import sentences, web
from headwise_models._report.page import rounded
from headwise_models._report.tally import Tally, stored_evidence
from headwise_models._report.view import Report
from headwise_models._report.wording import counted, listed, percent
from headwise_models._results.explanation import BaseExplanation, Explanation

MOST_ROWS, MOST_TOKENS = 1000, 300_000  # in a page
_MOST = {"subjects": 12, "confusions": 15, "left_out": 100}
_LONGEST_FIELD = 200
_TOO_LONG = "its explanation was too long for a cell, and was not stored; explain the file again"


class DatasetReport:
    """Each result comes with its label, or None. Of a row, only its number and its label are kept.

    Attributes:
        left_out, left_out_count: the first rows that have no explanation, with why; and how many lack one.
        labels: by row, its label, its prediction, and whether they agree.
        confusions: how often each label was taken for each prediction, the commonest first.
        subjects: for each target, the commonest first, its rows and its strongest words.
        peaks: if an activation is explained, the rows that excite it most, each with its number in the file.
    """

    def __init__(self, results: Iterable[tuple[Mapping[str, Any], Any]], name: str) -> None:
        self.name, self.left_out, self.left_out_count = name, list[tuple[Any, str]](), 0
        self._numbers, self._sizes, tally = list[Any](), list[int](), Tally()
        for result, label in results:
            if not _is_explained(result):
                self.left_out_count += 1
                if len(self.left_out) < _MOST["left_out"]:
                    self.left_out.append((result.get("row"), str(result.get("error", _TOO_LONG))))
                continue
            report = self._report(result)
            tally.add(len(self._numbers), report, label)
            self._numbers.append(result.get("row"))
            self._sizes.append(len(report.texts))
        if not self._numbers:
            cause = f"; row {self.left_out[0][0]}: {self.left_out[0][1]}" if self.left_out else ""
            raise FormatError(f"{name} holds no explanation{cause}")
        self.labels, self._notes = tally.labels()
        self._mistakes = {index: row[:2] for index, row in self.labels.items() if not row.is_right}
        self.confusions = Counter(self._mistakes.values()).most_common()
        self.models, self.peaks = list(tally.models), [(self._numbers[peak.row], peak) for peak in tally.peaks]
        self.activation = listed([*tally.activations][:3])
        self.subjects = sorted(tally.subjects.items(), key=lambda pair: -pair[1].rows)

    @property
    def lead(self) -> str:
        if not (labelled := len(self.labels)):
            return f"The results explain {counted(len(self._numbers), 'row')}."
        right = labelled - len(self._mistakes)
        share = "100%" if right == labelled else percent(right / labelled) if right else "0%"
        return f"The model is right on {right:,} of {counted(labelled, 'row')} ({share})."

    @property
    def notes(self) -> list[str]:
        unlabelled = len(self._numbers) - len(self.labels) if self.labels else 0
        gaps = ((unlabelled, "with no label"), (self.left_out_count, "with no explanation"))
        return [*(f"Not counted: {counted(count, 'row')} {why}." for count, why in gaps if count), *self._notes]

    def to_dict(self) -> dict[str, Any]:
        labelled = len(self.labels)
        return {
            "format_version": 1,
            "explained": len(self._numbers),
            "left_out": self.left_out_count,
            "labelled": labelled,
            "accuracy": (labelled - len(self._mistakes)) / labelled if labelled else None,
            "mistakes": [self._numbers[index] for index in self._mistakes],
            "notes": self.notes,
            **(
                {"highest": [{"row": n, "score": p.value, "token": p.token} for n, p in self.peaks]}
                if self.peaks
                else {}
            ),
        }

    def page(self, results: Iterable[Mapping[str, Any]], columns: Collection[str]) -> str:
        """`results` are the same again. Of their input's columns, the page holds only these."""
        shown, rows = self._shown(), []
        for index, result in zip(range(max(shown) + 1), filter(_is_explained, results), strict=False):
            if index in shown:
                rows.append(_row(result, self._report(result), columns))
                if (label := self.labels.get(index)) is not None:
                    rows[-1] |= {"label": printable(label.label), "right": label.is_right}
        counts = {"shown": len(rows), "explained": len(self._numbers)}
        body = web.fragment("dataset", {"rows": rows, **counts}, report=self, most=_MOST, **counts)
        return web.document("dataset", self.lead, body)

    def _shown(self) -> set[int]:
        """A row for each button of the page, and then mistakes and other rows in turn, from all over the file."""
        firsts = {pair: index for index, pair in reversed(self._mistakes.items())}
        wanted = [firsts[pair] for pair, _ in self.confusions[: _MOST["confusions"]]]
        wanted += [peak.row for _, peak in self.peaks]
        for _, subject in self.subjects[: _MOST["subjects"]]:
            wanted += [word.first_row for side in subject.strongest() for word in side]
        others = [index for index in range(len(self._numbers)) if index not in self._mistakes]
        turns = [enumerate(_spread(rows)) for rows in (list(self._mistakes), others)]
        wanted += [index for _, index in sorted(pair for turn in turns for pair in turn)]
        shown, size = set[int](), 0
        for index in dict.fromkeys(wanted):
            if len(shown) == MOST_ROWS or (shown and size + self._sizes[index] > MOST_TOKENS):
                break
            shown.add(index)
            size += self._sizes[index]
        return shown

    def _report(self, result: Mapping[str, Any]) -> Report:
        try:
            return Report(stored_evidence(result), words=True)
        except FormatError as error:
            raise FormatError(f"{self.name}, row {result.get('row')}: {error}") from None


def _is_explained(result: Mapping[str, Any]) -> bool:
    return "error" not in result and "too_long" not in result


def _spread(rows: Sequence[int]) -> list[int]:
    """In an order whose every beginning is spread evenly over them: that of the multiples of the golden ratio."""
    return [rows[place] for place in sorted(range(len(rows)), key=lambda place: place * 0.6180339887498949 % 1)]


def _row(result: Mapping[str, Any], report: Report, columns: Collection[str]) -> dict[str, Any]:
    e, view, fields = report.evidence, report.whole, result.get("fields")
    asked = {name: fields.get(name) for name in columns} if isinstance(fields, dict) else {}
    toward, away = ([text.lower() for text, _ in side] for side in report.leaders(view))
    return {
        "row": result.get("row"),
        "texts": [printable(text.replace("\r\n", "\n"), keep="\n\t") for text in report.texts],
        "origins": "".join(origin[0] for origin in report.origins),
        "second": report.second_text,
        "marked": list(report.marked),
        "relevance": rounded(view.relevance),
        "top": report.scale(view),
        "lead": sentences.lead(report, view),
        "more": [sentences.evidence(report, view), sentences.rivals(report, view), sentences.heads(report, view)],
        "fields": [[printable(k), printable(str(v)[:_LONGEST_FIELD])] for k, v in asked.items() if v not in (None, "")],
        "prediction": printable(e.prediction.strip()) if isinstance(e, Explanation) else None,
        "confidence": _confidence(e),
        "subject": sentences.subject_name(e),
        "toward": toward,
        "away": away,
    }


def _confidence(e: BaseExplanation) -> float | None:
    """The probability of the prediction, where that is known; for a bare number, the number."""
    if not isinstance(e, Explanation):
        return None
    if sentences.is_number(e):
        return e.score
    return e.probability if e.target_id == e.prediction_id else dict(e.rivals[:1]).get(e.prediction)
