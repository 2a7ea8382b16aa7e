"""The results of a dataset as one page, and in a few sentences."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from headwise import FormatError
from headwise.services import printable
from headwise_models._explaining.explanation import Evidence, Explanation
from headwise_models._report import sentences, web
from headwise_models._report.page import rounded
from headwise_models._report.tally import Tally, stored_evidence
from headwise_models._report.view import Report
from headwise_models._report.wording import counted, percent

_MOST_SUBJECTS, _MOST_WORDS, _MOST_CONFUSIONS, _MOST_LEFT_OUT, _LONGEST_FIELD = 12, 12, 15, 100, 200
_TOO_LONG = "its explanation was too long for a cell; JSON Lines has no such limit"


class DatasetReport:
    """Each result comes with its label, or None. Only what the page shows of it is kept.

    Attributes:
        rows: what the page's script is told of each explained row.
        left_out: the number of each other row, and why.
        labelled, right: how many rows have a label, and how many of those the model gets right.
        confusions: how often each label was taken for each prediction, the commonest first.
        pushes: for each target, its rows, and the words that most often lead for it and against it.
    """

    def __init__(self, results: Iterable[tuple[Mapping[str, Any], Any]], name: str) -> None:
        self.name, self.rows, self.left_out, tally = name, list[dict[str, Any]](), list[tuple[Any, str]](), Tally()
        for result, label in results:
            if "error" in result or "too_long" in result:
                self.left_out.append((result.get("row"), str(result.get("error", _TOO_LONG))))
                continue
            try:
                report = Report(stored_evidence(result), words=True)
            except FormatError as error:
                raise FormatError(f"{name}, row {result.get('row')}: {error}") from None
            subject, toward, away = tally.add(len(self.rows), report, label)
            self.rows.append(_row(result, report) | {"subject": subject, "toward": toward, "away": away})
        if not self.rows:
            cause = f"; row {self.left_out[0][0]}: {self.left_out[0][1]}" if self.left_out else ""
            raise FormatError(f"{name} holds no explanation{cause}")
        labels, self._notes = tally.labels()
        for index, (label, is_right) in labels.items():
            self.rows[index] |= {"label": printable(label), "right": is_right}
        mistakes = Counter((row["label"], row["prediction"]) for row in self.rows if row.get("right") is False)
        self.labelled, self.right, self.confusions = len(labels), len(labels) - mistakes.total(), mistakes.most_common()
        self.models, self.pushes = list(tally.models), sorted(tally.pushes.items(), key=lambda pair: -pair[1].rows)

    @property
    def lead(self) -> str:
        if not self.labelled:
            return f"The results explain {counted(len(self.rows), 'row')}."
        share = "100%" if self.right == self.labelled else percent(self.right / self.labelled) if self.right else "0%"
        return f"The model is right on {self.right:,} of {counted(self.labelled, 'row')} ({share})."

    @property
    def notes(self) -> list[str]:
        unlabelled = len(self.rows) - self.labelled if self.labelled else 0
        gaps = ((unlabelled, "with no label"), (len(self.left_out), "with no explanation"))
        return [*(f"Not counted: {counted(count, 'row')} {why}." for count, why in gaps if count), *self._notes]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "explained": len(self.rows),
            "left_out": len(self.left_out),
            "labelled": self.labelled,
            "accuracy": self.right / self.labelled if self.labelled else None,
            "mistakes": [row["row"] for row in self.rows if row.get("right") is False],
            "notes": self.notes,
        }

    def page(self) -> str:
        most = {"subjects": _MOST_SUBJECTS, "words": _MOST_WORDS, "confusions": _MOST_CONFUSIONS}
        body = web.fragment("dataset", {"rows": self.rows}, report=self, most=most | {"left_out": _MOST_LEFT_OUT})
        return web.document("dataset", self.lead, body)


def _row(result: Mapping[str, Any], report: Report) -> dict[str, Any]:
    e, view, fields = report.evidence, report.whole, result.get("fields")
    shown = {str(name): str(value) for name, value in fields.items()} if isinstance(fields, dict) else {}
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
        "fields": [[printable(name), printable(text[:_LONGEST_FIELD])] for name, text in shown.items() if text],
        "prediction": printable(e.prediction.strip()) if isinstance(e, Explanation) else None,
        "sureness": _sureness(e),
    }


def _sureness(e: Evidence) -> float | None:
    """The probability of the prediction, where that is known; for a bare number, the number."""
    if not isinstance(e, Explanation):
        return None
    if sentences.is_number(e):
        return e.score
    return e.probability if e.target_id == e.prediction_id else dict(e.rivals[:1]).get(e.prediction)
