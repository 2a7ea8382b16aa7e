"""How results lie in a file, and the plain way: one line of JSON for each."""

import json
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from headwise_models._datasets.prompt_file import Row


class StoredResult(NamedTuple):
    """A record that starts on `line`. It has no `result` if it is unreadable, and no `end` if it is cut short."""

    line: int
    result: Any
    end: int | None


class ResultFormat(ABC):
    @abstractmethod
    def opens(self, start: bytes) -> bool:
        """Whether a file that starts so is one of these, even if it was cut short."""

    @abstractmethod
    def records(self, file: BinaryIO) -> Iterator[StoredResult]: ...

    @abstractmethod
    def encode(self, lines: Sequence[str], are_first: bool) -> bytes:
        """From results as JSON."""

    @abstractmethod
    def difference(self, result: Mapping[str, Any], row: Row) -> str | None:
        """What shows that `result` is not that of `row`, if anything."""

    def is_outgrown(self, file: BinaryIO) -> bool:
        """Whether `file` lacks a column that the results which were encoded last have."""
        return False

    def rewrite(self, file: BinaryIO, copy: BinaryIO) -> None:
        """Copy an outgrown file, with those columns added."""
        raise NotImplementedError


class JsonLines(ResultFormat):
    _OPENING = b'{"results_version": '

    def opens(self, start: bytes) -> bool:
        return self._OPENING.startswith(start.removeprefix(BOM_UTF8)[: len(self._OPENING)])

    def records(self, file: BinaryIO) -> Iterator[StoredResult]:
        for number, line in enumerate(iter(file.readline, b""), 1):
            if line.strip():
                yield StoredResult(number, parsed(line), file.tell() if line.endswith(b"\n") else None)

    def encode(self, lines: Sequence[str], are_first: bool) -> bytes:
        return "".join(f"{line}\n" for line in lines).encode()

    def difference(self, result: Mapping[str, Any], row: Row) -> str | None:
        ours = {"row": row.number, "prompt": row.prompt, "fields": row.fields}
        return next((key for key, value in ours.items() if canonical(result.get(key)) != canonical(value)), None)


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
