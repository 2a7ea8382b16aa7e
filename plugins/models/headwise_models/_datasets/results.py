"""The results file: one record for each row of the input, in order.

It is its own checkpoint. Every record holds its row's input and the settings of the run, so a run goes on only from
records that it would have written itself, and there is no second file to lose.
"""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from headwise import FileError, FormatError
from headwise_models._datasets.layouts import JsonLines, Layout, Stored
from headwise_models._datasets.lines import open_text, read_errors
from headwise_models._datasets.reading import Row
from headwise_models._datasets.spreadsheet import DELIMITERS, Spreadsheet

VERSION = 1
_WAY_OUT = "give another --output, or --overwrite to start again"


def result_line(row: Row, outcome: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    """`outcome` is an explanation's fields, or an error's. A row's own are kept apart, so that no names can clash."""
    start = {"results_version": VERSION, "row": row.number, "prompt": row.prompt, "fields": row.fields}
    return json.dumps({**start, **outcome, "run": run})


class Results:
    """Standard output, which has no earlier results. `kept` counts those, and `kept_errors` the bad rows in them."""

    kept = kept_errors = 0

    def holds(self, row: Row) -> bool:
        """Whether the result of `row` is there already. Each row must be asked about, in order."""
        return False

    def append(self, lines: Sequence[str]) -> None:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()

    def finish(self) -> None:
        """Call after the last row."""


class ResultsFile(Results):
    """Nothing in the file changes until every line of it has been checked and there is a line to add."""

    def __init__(self, file: BinaryIO, path: str, run: Mapping[str, Any], overwrite: bool) -> None:
        self._file, self._path, self._run = file, path, run
        self._end: int | None = 0  # of the last whole record; None once the rest has been cut off
        delimiter = DELIMITERS.get(Path(path).suffix.lower())
        self._layout: Layout = JsonLines() if delimiter is None else Spreadsheet(delimiter)
        if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
            warnings.warn(f"{path} will hold JSON Lines; for a table, name a .csv file", stacklevel=1)
        self._earlier = iter(()) if overwrite else self._read()

    def holds(self, row: Row) -> bool:
        result = next(self._earlier, None)
        self._layout.expect(row)
        if result is None:
            return False
        self._check_run(result["run"])
        if (difference := self._layout.difference(result, row)) is not None:
            raise self._refusal(f"comes from another input: line {row.line} of this one differs in its {difference}")
        self.kept += 1
        self.kept_errors += "error" in result
        return True

    def append(self, lines: Sequence[str]) -> None:
        data = memoryview(self._layout.encode(lines, self._end == 0))
        with _failing_as_file_error(self._path):
            if self._end is not None:
                self._file.truncate(self._end)
                self._file.seek(self._end)
                self._end = None
            while data:  # past the buffer, which would try again on closing after a full disk
                data = data[os.write(self._file.fileno(), data) :]
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        if next(self._earlier, None) is not None:
            raise self._refusal(f"comes from another input: it has more than this one's {self.kept} rows")
        self.append([])

    def _read(self) -> Iterator[dict[str, Any]]:
        if not self._file.seek(0, os.SEEK_END):
            return
        if (layout := _layout_of(self._file)) is None:
            raise self._refusal("exists, and does not hold results of headwise")
        if isinstance(layout, JsonLines) and isinstance(self._layout, Spreadsheet):
            warnings.warn(f"{self._path} holds JSON Lines, and stays so; --overwrite makes it a table", stacklevel=1)
        if type(layout) is not type(self._layout):
            self._layout = layout
        for record in self._layout.records(self._file):
            if record.result is None and record.end is None:  # cut short by a kill
                return
            result = _checked(record, self._path, f"; delete from that line on to keep the rest; {_WAY_OUT}")
            if record.end is None:  # or an editor dropped the last line break
                self._check_run(result["run"])
                return
            yield result
            self._end = record.end

    def _check_run(self, earlier: Mapping[str, Any]) -> None:
        before, now = earlier["options"], self._run["options"]
        if changed := [name for name in {**before, **now} if before.get(name) != now.get(name)]:
            changes = (f"{name} was {_shown(before, name)} and is now {_shown(now, name)}" for name in changed)
            raise self._refusal(f"was made with other options: {', '.join(changes)}")
        tokenizer = self._run.get("tokenizer")
        if earlier.get("checkpoint") != self._run["checkpoint"] or earlier.get("tokenizer", tokenizer) != tokenizer:
            raise self._refusal("comes from another model: the weights, config, tokenizer or chat template differ")

    def _refusal(self, cause: str) -> FormatError:
        return FormatError(f"{self._path} {cause}; {_WAY_OUT}")


def read_results(path: str) -> Iterator[dict[str, Any]]:
    """The results in a file of either layout, which a run may still be writing."""
    with open_text(path, "utf-8") as text, read_errors(path, "utf-8"):
        file = text.buffer if text.seekable() else io.BytesIO(text.buffer.read())
        if (layout := _layout_of(file)) is None:
            raise FormatError(f"{path} does not hold results; `headwise explain --input FILE --output` writes those")
        for record in layout.records(file):
            if record.result is None and record.end is None:
                warnings.warn(f"{path} ends in a row that was cut short, which is left out", stacklevel=1)
            else:
                yield _checked(record, path, "")


def _layout_of(file: BinaryIO) -> Layout | None:
    file.seek(0)
    start = file.read(1 << 16)
    file.seek(0)
    return next((layout for layout in (JsonLines(), Spreadsheet(",")) if layout.opens(start)), None)


def _checked(record: Stored, path: str, way_out: str) -> dict[str, Any]:
    try:
        result: dict[str, Any] = record.result
        if (version := result["results_version"]) == VERSION:
            dict(result["run"]["options"])
    except (ValueError, TypeError, KeyError):
        raise FormatError(f"{path} is damaged at line {record.line}{way_out}") from None
    if version != VERSION:
        raise FormatError(
            f"{path} has results version {version!r}, and this headwise reads versions up to {VERSION}; "
            "upgrade headwise"
        )
    return result


def _shown(options: Mapping[str, Any], name: str) -> str:
    return repr(options[name]) if name in options else "the default"


@contextmanager
def open_results(path: str | None, run: Mapping[str, Any], overwrite: bool) -> Iterator[Results]:
    """Hold the file against other runs until the block ends, or the process does."""
    if path is None:
        yield Results()
        return
    target = Path(path).expanduser()
    with _failing_as_file_error(path):
        if target.exists() and not target.is_file():
            raise FormatError(f"{path} is not a plain file; leave out --output to write to standard output")
        file = target.open("a+b")
    with file:
        _lock(file, path)
        yield ResultsFile(file, path, run, overwrite)


def _lock(file: BinaryIO, path: str) -> None:
    from filelock import lock_descriptor

    try:
        is_ours = lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:
        warnings.warn(f"{path} cannot be locked ({error.strerror}), so start no second run on it", stacklevel=1)
        return
    if not is_ours:
        raise FileError(f"another run is writing to {path}; wait for it, or give another --output")


@contextmanager
def _failing_as_file_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
