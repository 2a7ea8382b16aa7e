"""The prompts in a file of text lines, JSON, CSV, TSV or Parquet."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, NamedTuple

from headwise import FormatError
from headwise._internal.checks import one_of
from headwise_models._datasets.csv_reader import (
    HEAD_LINES,
    MOST_SCANNED,
    Record,
    csv_records,
    find_header,
    find_name,
    no_such_column,
)
from headwise_models._datasets.json_array import entries, is_array
from headwise_models._datasets.lines import Line, lines_of, open_text
from headwise_models._datasets.parquet_reader import open_parquet, parquet_records

FORMATS = ("text", "json", "jsonl", "csv", "tsv", "unquoted", "parquet")
_BY_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "table",
}
BINARY_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".pdf", ".arrow", ".feather", ".orc", ".avro", ".db", ".sqlite"),
    *(".gz", ".zip", ".bz2", ".xz", ".zst", ".tar", ".pkl", ".pickle", ".npy", ".npz", ".h5", ".pt", ".safetensors"),
)
_OBJECT = re.compile(r'\s*(\[?\s*\{\s*".*\}\s*[\],]?|\[)\s*$')  # a row of JSON, or the start of an array
_COUNTED_BYTES = 1 << 25  # a larger file is not read a second time just to show its total


class Row(NamedTuple):
    """The `number`th row of a file, which starts on `line`. It has an `error` if it cannot be used."""

    number: int
    line: int
    prompt: Any
    fields: dict[str, Any]
    error: str | None = None


@dataclass(frozen=True)
class PromptFile:
    """`path` may be "-", for standard input. With `ids`, prompts are token ids, unless none of the first is numbers."""

    path: str
    format: str | None = None
    column: str | None = None
    encoding: str = "utf-8"
    ids: bool = False

    @contextmanager
    def rows(self) -> Iterator[Iterator[Row]]:
        """Stream the rows. What is wrong with the file as a whole is raised at once."""
        with self._records() as records:
            rows = self._rows(records)
            if (first := next(rows, None)) is None:
                raise FormatError(f"{self.path} holds no prompts")
            yield chain([first], rows)

    @property
    def can_be_read_again(self) -> bool:
        return self.path != "-" and os.path.isfile(os.path.expanduser(self.path))

    def count(self) -> int | None:
        """The number of rows, where that is quick to find."""
        if self._kind == "parquet":
            with open_parquet(self.path) as parquet:
                return int(parquet.metadata.num_rows)
        if not self.can_be_read_again or os.path.getsize(os.path.expanduser(self.path)) > _COUNTED_BYTES:
            return None
        with self.rows() as rows:
            return sum(1 for _ in rows)

    @property
    def _wanted(self) -> Sequence[str]:
        return ("prompt", "text") if self.column is None else (self.column,)

    @property
    def _kind(self) -> str:
        if self.format is not None:
            return one_of("input_format", self.format, FORMATS)
        if (suffix := PurePath(self.path).suffix.lower()) in BINARY_SUFFIXES:
            raise FormatError(f"{self.path} is a {suffix} file; save or unpack it as CSV, JSON Lines, Parquet or text")
        return _BY_SUFFIX.get(suffix, "text")

    @contextmanager
    def _records(self) -> Iterator[Iterator[Record]]:
        path, kind = self.path, self._kind
        if kind == "parquet":
            with open_parquet(path) as parquet:
                yield parquet_records(parquet, path, self._wanted)
            return
        with open_text(path, self.encoding) as file:
            if kind == "text":
                yield self._text_records(lines_of(file, path, self.encoding))
            elif kind in ("json", "jsonl"):
                read = entries if is_array(file, path) else lines_of
                yield self._json_records(read(file, path, self.encoding))
            else:
                yield csv_records(lines_of(file, path, self.encoding, MOST_SCANNED), path, self._wanted, kind)

    def _rows(self, records: Iterator[Record]) -> Iterator[Row]:
        head, warned = list(islice(records, HEAD_LINES if self.ids else 0)), False
        are_ids = any(is_ids(row.prompt) and not row.error for row in (self._row(0, each, True) for each in head))
        for number, record in enumerate(chain(head, records), 1):
            row = self._row(number, record, are_ids)
            if not warned and row.error is None and isinstance(row.prompt, str) and row.prompt.endswith(" "):
                warned = True
                note = "the prompt ends in a space, which is kept and changes what a model predicts"
                warnings.warn(f"{self.path}, line {row.line}: {note}", stacklevel=1)
            yield row

    def _row(self, number: int, record: Record, are_ids: bool) -> Row:
        fields = dict(record.values)
        name = find_name(list(fields), self._wanted)
        prompt, error = None if name is None else fields.pop(name), record.error
        if name is None:
            error = error or f"it has no field {' or '.join(map(repr, self._wanted))}"
        elif prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            error = "the prompt is empty"
        elif isinstance(prompt, str):
            if are_ids and (ids := parse_ids(prompt)) is not None:
                prompt = ids
            elif are_ids:
                error = "with --ids, the prompt must be whole numbers"
        elif not (is_ids(prompt) or (isinstance(prompt, list) and all(isinstance(part, dict) for part in prompt))):
            error = f"the prompt must be text, token ids or chat messages, got {json.dumps(prompt)[:60]}"
        return Row(number, record.line, prompt, fields, error)

    def _text_records(self, lines: Iterator[Line]) -> Iterator[Record]:
        filled = (line for line in lines if line.error or line.text.strip())
        head = list(islice(filled, 5))
        if self.format is None and head:
            header = find_header(head, self._wanted)
            has_header = header and not header.spaced and (header.line == head[0].number or len(header.cells) > 1)
            if self.column is not None or has_header or _OBJECT.match(head[0].text):
                raise FormatError(
                    f"{self.path} would be read as one prompt on each line, but it seems to have columns; "
                    f"say which it is with --input-format ({', '.join(FORMATS)})"
                )
        for line in chain(head, filled):
            yield Record(line.number, {} if line.error else {self._wanted[0]: line.text.rstrip()}, line.error)

    def _json_records(self, lines: Iterator[Line]) -> Iterator[Record]:
        filled = (line for line in lines if line.error or line.text.strip())
        first = list(islice(filled, 1))
        if first and first[0].text.strip() == "{":
            raise FormatError(f"{self.path} is one JSON object; give an array of rows, or one object on each line")
        records, head = self._parsed(chain(first, filled)), []
        for record in islice(records, HEAD_LINES):
            head.append(record)
            if find_name(list(record.values), self._wanted) is not None:
                break
        else:
            if named := next((record for record in head if record.values), None):
                raise no_such_column(self.path, self._wanted, f"line {named.line} has {str(list(named.values))[:200]}")
        yield from chain(head, records)

    def _parsed(self, lines: Iterator[Line]) -> Iterator[Record]:
        """An object that is spread over lines is one bad row, even if some of those lines are JSON by themselves."""
        opening = None
        for line in lines:
            if opening is None or not (line.text.startswith(("]", "}", ",")) or _indent(line) > _indent(opening)):
                yield (record := self._json_record(line))
                opening = line if record.error else None

    def _json_record(self, line: Line) -> Record:
        if line.error:
            return Record(line.number, {}, line.error)
        try:
            value = json.loads(line.text, parse_float=_finite, parse_constant=_finite)
        except json.JSONDecodeError as error:
            return Record(line.number, {}, f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}")
        except (ValueError, RecursionError):
            return Record(line.number, {}, "it holds a number too long, or values nested too deeply, to be read")
        return Record(line.number, value if isinstance(value, dict) else {self._wanted[0]: value})


def _indent(line: Line) -> int:
    return len(line.text) - len(line.text.lstrip())


def parse_ids(text: str) -> list[int] | None:
    words = text.strip("[] ").replace(",", " ").split()
    return [int(word) for word in words] if all(re.fullmatch(r"[+-]?\d{1,18}", word) for word in words) else None


def is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(entry) is int and abs(entry) < 2**63 for entry in value)


def _finite(text: str) -> float | str | None:
    """Python writes NaN and Infinity, which JSON does not have. They are passed on as null and as text."""
    number = float(text)
    return number if math.isfinite(number) else None if math.isnan(number) else text
