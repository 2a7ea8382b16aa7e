"""The results file: one record for each row of the input, in order.

It is its own checkpoint. Every record holds its row's input and the settings of the run, so a run goes on only from
records that it would have written itself, and there is no second file to lose.
"""

import json
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from headwise import ConfigError, FileError, FormatError
from headwise._internal.services import replacing
from headwise_models._datasets.csv_results import DELIMITERS, CsvResults
from headwise_models._datasets.lines import open_text, read_errors
from headwise_models._datasets.prompt_file import BINARY_SUFFIXES, Row
from headwise_models._datasets.result_formats import JsonLines, ResultFormat, StoredResult

VERSION = 1
_OTHER_SUFFIXES = (*BINARY_SUFFIXES, ".parquet", ".pq", ".html", ".htm", ".xml", ".yaml", ".yml", ".png")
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

    def __init__(self, path: str, run: Mapping[str, Any], overwrite: bool) -> None:
        self._path, self._run = path, run
        self._file = _open_locked(path)
        self._end = 0  # of the last whole record
        self._size = self._file.seek(0, os.SEEK_END)
        delimiter = DELIMITERS.get(Path(path).suffix.lower())
        self._format: ResultFormat = JsonLines() if delimiter is None else CsvResults(delimiter)
        self._earlier = iter(()) if overwrite else self._read()

    def close(self) -> None:
        self._file.close()

    def holds(self, row: Row) -> bool:
        result = next(self._earlier, None)
        if result is None:
            return False
        self._check_run(result["run"])
        if (difference := self._format.difference(result, row)) is not None:
            raise self._refusal(f"comes from another input: line {row.line} of this one differs in its {difference}")
        self.kept += 1
        self.kept_errors += "error" in result
        return True

    def append(self, lines: Sequence[str]) -> None:
        data = memoryview(self._format.encode(lines, self._end == 0))
        with _failing_as_file_error(self._path):
            if os.fstat(self._file.fileno()).st_size != self._size:  # some file systems have no locks
                raise FileError(f"something else is writing to {self._path}; give another --output")
            if self._size > self._end:
                self._file.truncate(self._end)
            self._file.seek(0)
            if self._end and self._format.is_outgrown(self._file):
                self._rewrite()
            self._end = self._size = self._file.seek(0, os.SEEK_END) + len(data)
            while data:  # past the buffer, which would try again on closing after a full disk
                data = data[os.write(self._file.fileno(), data) :]
            os.fsync(self._file.fileno())

    def _rewrite(self) -> None:
        """A kill leaves the old file or the new one, whole."""
        self._file.seek(0)
        with replacing(self._path) as draft, draft.open("wb") as copy, self._file:  # Windows renames no open file
            self._format.rewrite(self._file, copy)
        self._file = _open_locked(self._path)

    def finish(self) -> None:
        if next(self._earlier, None) is not None:
            raise self._refusal(f"comes from another input: it has more than this one's {self.kept} rows")
        self.append([])

    def _read(self) -> Iterator[dict[str, Any]]:
        if not self._file.seek(0, os.SEEK_END):
            return
        if (result_format := _format_of(self._file)) is None:
            raise self._refusal("exists, and does not hold results of headwise")
        if type(result_format) is not type(self._format):
            held, suffix = ("JSON Lines", ".jsonl") if isinstance(result_format, JsonLines) else ("a table", ".csv")
            raise self._refusal(f"holds {held}, so rename it to end in {suffix}")
        for record in self._format.records(self._file):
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


@contextmanager
def read_results(path: str) -> Iterator[Callable[[], Iterator[dict[str, Any]]]]:
    """Gives what reads the results from their start, in a file of either format that a run may still be writing."""

    def results() -> Iterator[dict[str, Any]]:
        with read_errors(path, "utf-8"):
            if (result_format := _format_of(file)) is None:
                raise FormatError(f"{path} does not hold results; `headwise explain --input --output` writes those")
            for record in result_format.records(file):
                if record.result is None and record.end is None:
                    warnings.warn(f"{path} ends in a row that was cut short, which is left out", stacklevel=1)
                else:
                    yield _checked(record, path, "")

    with ExitStack() as stack:
        file: Any = stack.enter_context(open_text(path, "utf-8")).buffer
        if not file.seekable():
            pipe, file = file, stack.enter_context(TemporaryFile())
            shutil.copyfileobj(pipe, file)
        yield results


def _format_of(file: BinaryIO) -> ResultFormat | None:
    file.seek(0)
    start = file.read(1 << 16)
    file.seek(0)
    return next((result_format for result_format in (JsonLines(), CsvResults(",")) if result_format.opens(start)), None)


def _checked(record: StoredResult, path: str, way_out: str) -> dict[str, Any]:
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
    check_output_name(path, overwrite)
    with closing(ResultsFile(path, run, overwrite)) as results:
        yield results


def check_output_name(path: str, overwrite: bool) -> None:
    """Refuse to begin a file whose name promises a format that is not written."""
    suffix, target = Path(path).suffix.lower(), os.path.expanduser(path)
    if suffix in _OTHER_SUFFIXES and (overwrite or not (os.path.isfile(target) and os.path.getsize(target))):
        raise ConfigError(
            f"results cannot be written as {suffix}; name a .jsonl, .csv or .tsv file, which can be resumed. Excel "
            "opens the last two, and `headwise report --html` makes a page of any"
        )


def _open_locked(path: str) -> BinaryIO:
    from filelock import lock_descriptor

    target = Path(path).expanduser()
    with _failing_as_file_error(path):
        if target.exists() and not target.is_file():
            raise FormatError(f"{path} is not a plain file; leave out --output to write to standard output")
        file = target.open("a+b")
    try:
        is_ours = lock_descriptor(file.fileno(), blocking=False)
    except OSError:  # without locks, `append` notices another run
        is_ours = True
    if not is_ours:
        file.close()
        raise FileError(f"another run is writing to {path}; wait for it, or give another --output")
    return file


@contextmanager
def _failing_as_file_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
