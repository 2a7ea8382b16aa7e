"""The target, contrast, answer, pair and place of each row: one for all rows, or from a column."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from headwise import ConfigError, FormatError
from headwise_models._datasets.csv_reader import find_name
from headwise_models._datasets.prompt_file import Row, is_ids, parse_ids
from headwise_models._errors import PromptError

_NAMES = ("target", "contrast", "answer", "pair", "at")
CHOICE_OPTIONS = (*_NAMES, *(f"{name}_column" for name in _NAMES))


class Choices:
    """Reads those of `options` that are in `CHOICE_OPTIONS`. With `ids`, a cell's text is token ids.

    Where `noun`, the head's word for a target, is "token", a bare number beside a text is ambiguous.
    """

    def __init__(self, options: Mapping[str, Any], ids: bool, noun: str | None = None) -> None:
        self._needs_texts = noun == "token" and not ids
        self.shared, self._ids = {name: options.get(name) for name in _NAMES}, ids
        self._columns = {name: column for name in _NAMES if (column := options.get(f"{name}_column")) is not None}
        if both := [name for name in self._columns if self.shared[name] is not None]:
            raise ConfigError(f"give {both[0]} or {both[0]}_column, not both")
        self.asked = {name for name in _NAMES if name in self._columns or self.shared[name] is not None}

    def check_columns(self, row: Row, path: str) -> None:
        for column in self._columns.values():
            if row.error is None and find_name(list(row.fields), [column]) is None:
                others = f"besides the prompt, only {list(row.fields)}"
                raise FormatError(f"{path} has no column {column!r} on line {row.line}; {others}")

    def checked(self, rows: Iterator[Row], path: str) -> Iterator[Row]:
        """The rows, of which the first good one must have every column that was named."""
        for row in rows:
            self.check_columns(row, path)
            yield row
            if row.error is None:
                break
        yield from rows

    def of(self, row: Row) -> dict[str, Any]:
        """An empty cell asks for the default."""
        chosen = dict(self.shared)
        for name, column in self._columns.items():
            value = row.fields.get(find_name(list(row.fields), [column]) or column)
            is_text = name == "pair" and isinstance(row.prompt, str)
            if self._ids and not is_text and isinstance(value, str) and (ids := parse_ids(value)):
                value = ids[0] if len(ids) == 1 and name not in ("answer", "pair") else ids
            if name == "answer" and not (value is None or isinstance(value, str) or is_ids(value)):
                raise PromptError(f"the answer must be text or a list of token ids, got {json.dumps(value)[:60]}")
            if name in ("target", "contrast") and self._needs_texts and type(value) is int and not is_ids(row.prompt):
                raise PromptError(f'its {name} is the number {value}: write "{value}" for that text, or give --ids')
            if name == "pair" and value in (None, ""):
                raise PromptError(f"its pair, in the column {column!r}, is empty")
            chosen[name] = None if value == "" else value
        return chosen
