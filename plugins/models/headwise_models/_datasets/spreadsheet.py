"""Results as CSV or TSV. People read the first columns, and resuming and reports read the last, which is JSON."""

import csv
import hashlib
import io
import json
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from headwise.services import printable
from headwise_models._datasets.layouts import Layout, Stored, canonical, parsed
from headwise_models._datasets.lines import MOST_CHARACTERS
from headwise_models._datasets.reading import Row
from headwise_models._explaining.answer import AnswerExplanation
from headwise_models._explaining.explanation import Evidence
from headwise_models._report.tally import leading_words, stored_evidence

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_OURS = ("row", "prompt", "prediction", "target", "contrast", "probability", "score", "for", "against", "error")
_RESULT = "headwise_result"
_LONGEST_CELL = 32_000  # Excel spills what exceeds 32,767 characters into further cells
_FORMULA = re.compile(r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|'*\t")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_LEFT_OUT = ("prompt", "fields", "words", "word_relevance", "offsets", "matrix")


class Spreadsheet(Layout):
    """A file that is there already keeps its own delimiter and columns."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter, self._header = delimiter, list[str]()
        self._theirs, self._unplaced = dict[str, None](), set[str]()

    def opens(self, start: bytes) -> bool:
        cut_short = (BOM_UTF8 + mark.join(_OURS).encode() for mark in DELIMITERS.values())
        return _delimiter_of(start) is not None or any(ours.startswith(start[: len(ours)]) for ours in cut_short)

    def records(self, file: BinaryIO) -> Iterator[Stored]:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_CHARACTERS))
        for line, data, end in _rows(file):
            if not self._header:
                if end is not None:
                    self._delimiter = _delimiter_of(data) or self._delimiter
                    self._header = self._cells(data) or [""]
            elif data.strip(b",;\t\r\n "):
                cells = dict(zip(self._header, self._cells(data), strict=False))
                is_last = data.count(b'""results_version""') < 2  # a stray quote takes in the rows after it
                yield Stored(line, _result(cells), end if is_last else file.tell())

    def expect(self, row: Row) -> None:
        if not self._header:
            self._theirs |= dict.fromkeys(map(_heading, row.fields))

    def encode(self, lines: Sequence[str], are_first: bool) -> bytes:
        self._header = self._header or [*_OURS, *self._theirs, _RESULT]
        text = io.StringIO()
        writer = csv.DictWriter(text, self._header, delimiter=self._delimiter, extrasaction="ignore")
        if are_first:
            text.write("\ufeff")  # without it, Excel does not read UTF-8
            writer.writeheader()
        for cells in (_cells(json.loads(line)) for line in lines):
            for name in sorted(cells.keys() - {*self._header, *self._unplaced}):
                warnings.warn(f"the table was begun without a column {name!r}, so it is left out", stacklevel=1)
                self._unplaced.add(name)
            writer.writerow(cells)
        return text.getvalue().encode()

    def difference(self, result: Mapping[str, Any], row: Row) -> str | None:
        if result.get("row") != row.number:
            return "row"
        return None if result.get("input") == _digest(row.prompt, row.fields) else "prompt or fields"

    def _cells(self, data: bytes) -> list[str]:
        try:
            return next(csv.reader([data.decode("utf-8-sig", "replace")], delimiter=self._delimiter), [])
        except csv.Error:
            return []


def _delimiter_of(header: bytes) -> str | None:
    names = rb'(?:^|([,;\t]))"?%s"?([,;\t])?' % _RESULT.encode()
    found = re.search(names, next(_rows(io.BytesIO(header)), (0, b"", 0))[1].removeprefix(BOM_UTF8))
    return (found[1] or found[2] or b",").decode() if found else None


def _rows(file: BinaryIO) -> Iterator[tuple[int, bytes, int | None]]:
    """Each row's first line, its bytes, and where it ends. A line break inside quotes ends nothing."""
    lines, quotes, number = list[bytes](), 0, 1
    for line in iter(file.readline, b""):
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield number, b"".join(lines), file.tell()
            lines, number = [], number + len(lines)
    if lines:
        yield number, b"".join(lines), None


def _result(cells: Mapping[str, str]) -> dict[str, Any] | None:
    """Its fields are the table's cells, which a person may have added to."""
    if not isinstance(result := parsed(cells.get(_RESULT, "")), dict):
        return None
    theirs = {name: text for name, text in cells.items() if name not in (*_OURS, _RESULT)}
    fields = {_typed(name).removesuffix(" (input)"): _typed(text) for name, text in theirs.items()}
    return result | {"prompt": _typed(cells.get("prompt", "")), "fields": fields}


def _cells(result: dict[str, Any]) -> dict[str, str]:
    ours = {name: result.get(name) for name in _OURS}
    if "error" not in result:
        e = stored_evidence(result)
        words = (", ".join(f"{text} ({value:+.3g})" for text, value in side) for side in leading_words(e))
        ours |= dict(zip(("for", "against"), words, strict=True)) | _of_answer(e)
    theirs = {_heading(name): value for name, value in result["fields"].items()}
    return {name: _text(value) for name, value in (ours | theirs).items()} | {_RESULT: _small(result)}


def _of_answer(e: Evidence) -> dict[str, Any]:
    if not isinstance(e, AnswerExplanation):
        return {}
    return {"target": e.answer, "probability": float(e.probabilities.prod(dtype=float))}


def _small(result: dict[str, Any]) -> str:
    """Without layers and heads; and without the explanation, if even that is too much for a cell."""
    kept = {name: value for name, value in result.items() if name not in _LEFT_OUT}
    kept["input"] = _digest(result["prompt"], result["fields"])
    if "error" not in result:
        kept["relevance"] = [float(f"{value:.6g}") for value in result["relevance"]]
        kept |= {name: [] for name in ("layer_relevance", "head_relevance", "head_counts")}
        kept |= {name: None for name in ("attention_maps", "steps") if name in kept}
    if len(text := json.dumps(kept, separators=(",", ":"))) <= _LONGEST_CELL:
        return text
    least = {name: kept[name] for name in ("results_version", "row", "input", "run")}
    return json.dumps(least | ({"error": kept["error"][:1000]} if "error" in kept else {"too_long": True}))


def _digest(prompt: Any, fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(canonical([prompt, fields]).encode()).hexdigest()[:32]


def _heading(name: str) -> str:
    return _text(f"{name} (input)" if name in (*_OURS, _RESULT) or name.endswith(" (input)") else name)


def _text(value: Any) -> str:
    """An apostrophe goes before what a spreadsheet would run as a formula."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = printable(text, keep="\n\t")
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _typed(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
