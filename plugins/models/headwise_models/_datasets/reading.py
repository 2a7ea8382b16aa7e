"""The prompts in a file of text lines, JSON, CSV or TSV."""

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
from headwise.checks import one_of
from headwise_models._datasets.arrays import entries, is_array
from headwise_models._datasets.lines import Line, lines_of, open_text
from headwise_models._datasets.tables import HEAD_LINES, Record, find_header, find_name, no_such_column, table_records

FORMATS = ("text", "json", "jsonl", "csv", "tsv")
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip", ".bz2", ".xz", ".zst", ".docx", ".pdf")
_OBJECT = re.compile(r'\s*(\[?\s*\{\s*".*\}\s*[\],]?|\[)\s*$')  # a row of JSON, or the start of an array
_COUNTED_BYTES = 1 << 25  # a larger file is not read a second time just to show its total


class Row(NamedTuple):
    """The `number`th row of a file, which starts on `line`. It has a `fault` if it cannot be used."""

    number: int
    line: int
    prompt: Any
    fields: dict[str, Any]
    fault: str | None = None


@dataclass(frozen=True)
class PromptFile:
    """`path` may be "-", for standard input. With `ids`, a text is read as token ids."""

    path: str
    format: str | None = None
    column: str | None = None
    encoding: str = "utf-8"
    ids: bool = False

    @contextmanager
    def rows(self) -> Iterator[Iterator[Row]]:
        """Stream the rows. What is wrong with the file as a whole is raised at once."""
        suffix = PurePath(self.path).suffix.lower()
        if self.format is None and suffix in _NOT_TEXT:
            raise FormatError(f"{self.path} is a {suffix} file; save or unpack it as CSV, TSV, JSON Lines or text")
        kind = _BY_SUFFIX.get(suffix, "text") if self.format is None else one_of("input_format", self.format, FORMATS)
        with open_text(self.path, self.encoding) as file:
            lines = lines_of(file, self.path, self.encoding)
            if kind == "text":
                records = self._text_records(lines)
            elif kind in ("json", "jsonl"):
                array = is_array(file, self.path)
                records = self._json_records(entries(file, self.path, self.encoding) if array else lines)
            else:
                records = table_records(lines, self.path, self._wanted)
            rows = self._rows(records)
            if (first := next(rows, None)) is None:
                raise FormatError(f"{self.path} holds no prompts")
            yield chain([first], rows)

    @property
    def can_be_read_again(self) -> bool:
        return self.path != "-" and os.path.isfile(os.path.expanduser(self.path))

    def count(self) -> int | None:
        """The number of rows, where that is quick to find."""
        if not self.can_be_read_again or os.path.getsize(os.path.expanduser(self.path)) > _COUNTED_BYTES:
            return None
        with self.rows() as rows:
            return sum(1 for _ in rows)

    @property
    def _wanted(self) -> Sequence[str]:
        return ("prompt", "text") if self.column is None else (self.column,)

    def _rows(self, records: Iterator[Record]) -> Iterator[Row]:
        warned = False
        for number, record in enumerate(records, 1):
            row = self._row(number, record)
            if not warned and row.fault is None and isinstance(row.prompt, str) and row.prompt.endswith(" "):
                warned = True
                note = "the prompt ends in a space, which is kept and changes what a model predicts"
                warnings.warn(f"{self.path}, line {row.line}: {note}", stacklevel=1)
            yield row

    def _row(self, number: int, record: Record) -> Row:
        fields = dict(record.values)
        name = find_name(list(fields), self._wanted)
        prompt, fault = None if name is None else fields.pop(name), record.fault
        if name is None:
            fault = fault or f"it has no field {' or '.join(map(repr, self._wanted))}"
        elif prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            fault = "the prompt is empty"
        elif isinstance(prompt, str):
            if self.ids and (ids := parse_ids(prompt)) is not None:
                prompt = ids
            elif self.ids:
                fault = "with --ids, the prompt must be whole numbers"
        elif not (is_ids(prompt) or (isinstance(prompt, list) and all(isinstance(part, dict) for part in prompt))):
            fault = f"the prompt must be text, token ids or chat messages, got {json.dumps(prompt)[:60]}"
        return Row(number, record.line, prompt, fields, fault)

    def _text_records(self, lines: Iterator[Line]) -> Iterator[Record]:
        filled = (line for line in lines if line.fault or line.text.strip())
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
            yield Record(line.number, {} if line.fault else {self._wanted[0]: line.text.rstrip()}, line.fault)

    def _json_records(self, lines: Iterator[Line]) -> Iterator[Record]:
        filled = (line for line in lines if line.fault or line.text.strip())
        first = list(islice(filled, 1))
        if first and first[0].text.strip() == "{":
            raise FormatError(f"{self.path} is one JSON object; give an array of rows, or one object on each line")
        records, head = map(self._json_record, chain(first, filled)), []
        for record in islice(records, HEAD_LINES):
            head.append(record)
            if find_name(list(record.values), self._wanted) is not None:
                break
        else:
            if named := next((record for record in head if record.values), None):
                raise no_such_column(self.path, self._wanted, f"line {named.line} has {str(list(named.values))[:200]}")
        yield from chain(head, records)

    def _json_record(self, line: Line) -> Record:
        if line.fault:
            return Record(line.number, {}, line.fault)
        try:
            value = json.loads(line.text, parse_float=_finite, parse_constant=_finite)
        except json.JSONDecodeError as error:
            return Record(line.number, {}, f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}")
        except (ValueError, RecursionError):
            return Record(line.number, {}, "it holds a number too long, or values nested too deeply, to be read")
        return Record(line.number, value if isinstance(value, dict) else {self._wanted[0]: value})


def parse_ids(text: str) -> list[int] | None:
    words = text.strip("[] ").replace(",", " ").split()
    return [int(word) for word in words] if all(re.fullmatch(r"[+-]?\d{1,18}", word) for word in words) else None


def is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(entry) is int and abs(entry) < 2**63 for entry in value)


def _finite(text: str) -> float | str | None:
    """Python writes NaN and Infinity, which JSON does not have. They are passed on as null and as text."""
    number = float(text)
    return number if math.isfinite(number) else None if math.isnan(number) else text
