"""The target, contrast, answer, pair and place of each row: one for all rows, or from a column."""

import json
from collections.abc import Mapping
from typing import Any

from headwise import ConfigError, FormatError
from headwise_models._datasets.reading import Row, is_ids, parse_ids
from headwise_models._datasets.tables import find_name
from headwise_models._errors import PromptError

_NAMES = ("target", "contrast", "answer", "pair", "at")
CHOICE_OPTIONS = (*_NAMES, *(f"{name}_column" for name in _NAMES))


class Choices:
    """Reads those of `options` that are in `CHOICE_OPTIONS`. With `ids`, a cell's text is token ids."""

    def __init__(self, options: Mapping[str, Any], ids: bool) -> None:
        self.shared, self._ids = {name: options.get(name) for name in _NAMES}, ids
        self._columns = {name: column for name in _NAMES if (column := options.get(f"{name}_column")) is not None}
        if both := [name for name in self._columns if self.shared[name] is not None]:
            raise ConfigError(f"give {both[0]} or {both[0]}_column, not both")
        self.asked = {name for name in _NAMES if name in self._columns or self.shared[name] is not None}

    def check_columns(self, first: Row, path: str) -> None:
        for column in self._columns.values():
            if first.fault is None and find_name(list(first.fields), [column]) is None:
                others = f"besides the prompt, only {list(first.fields)}"
                raise FormatError(f"{path} has no column {column!r} on line {first.line}; {others}")

    def of(self, row: Row) -> dict[str, Any]:
        """An empty cell asks for the default."""
        chosen = dict(self.shared)
        for name, column in self._columns.items():
            value = row.fields.get(find_name(list(row.fields), [column]) or column)
            if self._ids and isinstance(value, str) and (ids := parse_ids(value)):
                value = ids[0] if len(ids) == 1 and name not in ("answer", "pair") else ids
            if name == "answer" and not (value is None or isinstance(value, str) or is_ids(value)):
                raise PromptError(f"the answer must be text or a list of token ids, got {json.dumps(value)[:60]}")
            if name == "pair" and value in (None, ""):
                raise PromptError(f"its pair, in the column {column!r}, is empty")
            chosen[name] = None if value == "" else value
        return chosen
