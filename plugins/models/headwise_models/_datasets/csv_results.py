"""Results as CSV or TSV. People read the first columns, and resuming and reports read the last, which is JSON."""

import csv
import hashlib
import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any, BinaryIO

from headwise._internal.services import printable
from headwise_models._datasets.lines import MOST_CHARACTERS
from headwise_models._datasets.prompt_file import Row
from headwise_models._datasets.result_formats import ResultFormat, StoredResult, canonical, parsed
from headwise_models._report.tally import leading_words, stored_evidence
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.explanation import BaseExplanation

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_OURS = ("row", "prompt", "prediction", "target", "contrast", "probability", "score", "for", "against", "error")
_RESULT = "headwise_result"
_LONGEST_CELL = 32_000  # Excel spills what exceeds 32,767 characters into further cells
_FORMULA = re.compile(r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|'*\t")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_NEEDS_QUOTES = re.compile(r'[,;|\t\r\n"]')
_LEFT_OUT = ("prompt", "fields", "words", "word_relevance", "offsets", "matrix")


class CsvResults(ResultFormat):
    """A file that is there already keeps its own delimiter and columns."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter, self._header = delimiter, list[str]()

    def opens(self, start: bytes) -> bool:
        cut_short = (BOM_UTF8 + mark.join(_OURS).encode() for mark in DELIMITERS.values())
        return _delimiter_of(start) is not None or any(ours.startswith(start[: len(ours)]) for ours in cut_short)

    def records(self, file: BinaryIO) -> Iterator[StoredResult]:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_CHARACTERS))
        for line, data, end in _rows(file):
            if not self._header:
                if end is not None:
                    self._delimiter = _delimiter_of(data) or self._delimiter
                    self._header = self._cells(data) or [""]
            elif data.strip(b",;\t\r\n "):
                cells = dict(zip(self._header, self._cells(data), strict=False))
                is_last = data.count(b'""results_version""') < 2  # a stray quote takes in the rows after it
                yield StoredResult(line, _result(cells), end if is_last else file.tell())

    def encode(self, lines: Sequence[str], are_first: bool) -> bytes:
        rows = [_cells(json.loads(line)) for line in lines]
        header = self._header if _RESULT in self._header else [*_OURS, _RESULT]
        added = {name: None for cells in rows for name in cells if name not in header}
        place = header.index(_RESULT)
        self._header = [*header[:place], *added, *header[place:]]
        table = [self._header] * are_first + [[cells.get(name, "") for name in self._header] for cells in rows]
        return BOM_UTF8 * are_first + b"".join(map(self._line, table))  # without the mark, Excel does not read UTF-8

    def is_outgrown(self, file: BinaryIO) -> bool:
        return self._cells(next(_rows(file))[1]) != self._header

    def rewrite(self, file: BinaryIO, copy: BinaryIO) -> None:
        header = self._cells(next(rows := _rows(file))[1])
        place, padding = header.index(_RESULT), [""] * (len(self._header) - len(header))
        copy.write(BOM_UTF8 + self._line(self._header))
        for _, data, _ in rows:
            cells = self._cells(data)
            copy.write(self._line([*cells[:place], *padding, *cells[place:]]))

    def difference(self, result: Mapping[str, Any], row: Row) -> str | None:
        if result.get("row") != row.number:
            return "row"
        return None if result.get("input") == _digest(row.prompt, row.fields) else "prompt or fields"

    def _line(self, cells: Sequence[str]) -> bytes:
        """Unlike the csv module, it quotes a cell that holds any delimiter: a spreadsheet may split at several."""
        quoted = ('"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell for cell in cells)
        return f"{self._delimiter.join(quoted)}\r\n".encode(errors="surrogateescape")

    def _cells(self, data: bytes) -> list[str]:
        try:
            return next(csv.reader([data.decode("utf-8-sig", "surrogateescape")], delimiter=self._delimiter), [])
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
    more = takewhile(bool, (cells.get(f"{_RESULT} {number}", "") for number in count(2)))
    if not isinstance(result := parsed(cells.get(_RESULT, "") + "".join(part[1:] for part in more)), dict):
        return None
    theirs = {name: text for name, text in cells.items() if not _is_ours(name)}
    fields = {_typed(name).removesuffix(" (input)"): _typed(text) for name, text in theirs.items()}
    return result | {"prompt": _typed(cells.get("prompt", "")), "fields": fields}


def _cells(result: dict[str, Any]) -> dict[str, str]:
    ours = {name: result.get(name) for name in _OURS}
    if "error" not in result:
        e = stored_evidence(result)
        words = (", ".join(f"{text} ({value:+.3g})" for text, value in side) for side in leading_words(e))
        ours |= dict(zip(("for", "against"), words, strict=True)) | _of_answer(e)
    theirs = {_heading(name): value for name, value in result["fields"].items()}
    return {name: _text(value) for name, value in (ours | theirs).items()} | _result_cells(result)


def _of_answer(e: BaseExplanation) -> dict[str, Any]:
    if not isinstance(e, AnswerExplanation):
        return {}
    return {"target": e.answer, "probability": float(e.probabilities.prod(dtype=float))}


def _result_cells(result: dict[str, Any]) -> dict[str, str]:
    """As JSON, without layers and heads. What one cell cannot hold goes on in others, after a mark against formulas."""
    kept = {name: value for name, value in result.items() if name not in _LEFT_OUT}
    kept["input"] = _digest(result["prompt"], result["fields"])
    if "error" not in result:
        kept["relevance"] = [float(f"{value:.6g}") for value in result["relevance"]]
        kept |= {name: [] for name in ("layer_relevance", "head_relevance", "head_counts")}
        kept |= {name: None for name in ("attention_maps", "steps") if name in kept}
    text = json.dumps(kept, separators=(",", ":"))
    first, *more = (text[start : start + _LONGEST_CELL] for start in range(0, len(text), _LONGEST_CELL))
    return {f"{_RESULT} {number}": f"~{part}" for number, part in enumerate(more, 2)} | {_RESULT: first}


def _digest(prompt: Any, fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(canonical([prompt, fields]).encode()).hexdigest()[:32]


def _is_ours(name: str) -> bool:
    return name in _OURS or bool(re.fullmatch(rf"{_RESULT}( \d+)?", name))


def _heading(name: str) -> str:
    return _text(f"{name} (input)" if _is_ours(name) or name.endswith(" (input)") else name)


def _text(value: Any) -> str:
    """An apostrophe goes before what a spreadsheet would run as a formula."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = printable(text, keep="\n\t")
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _typed(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
