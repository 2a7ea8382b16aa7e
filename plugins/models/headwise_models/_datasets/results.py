"""The results file: one JSON line for each row of the input, in order.

It is its own checkpoint. Every line holds its row's input and the settings of the run, so a run goes on only from
lines that it would have written itself, and there is no second file to lose.
"""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from headwise import FileError, FormatError
from headwise_models._datasets.reading import Row

VERSION = 1
_OPENING = b'{"results_version": '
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
        self._end: int | None = 0  # of the last whole line; None once the rest has been cut off
        self._earlier = iter(()) if overwrite else self._read()

    def holds(self, row: Row) -> bool:
        if (result := next(self._earlier, None)) is None:
            return False
        self._check_run(result["run"])
        for key, value in (("row", row.number), ("prompt", row.prompt), ("fields", row.fields)):
            if json.dumps(result.get(key), sort_keys=True) != json.dumps(value, sort_keys=True):
                raise self._refusal(f"comes from another input: line {row.line} of this one differs in its {key}")
        self.kept += 1
        self.kept_errors += "error" in result
        return True

    def append(self, lines: Sequence[str]) -> None:
        data = memoryview("".join(f"{line}\n" for line in lines).encode())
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
        self._file.seek(0)
        if not _OPENING.startswith(self._file.read(len(_OPENING) + 3).removeprefix(b"\xef\xbb\xbf")[: len(_OPENING)]):
            raise self._refusal("exists, and does not hold results of headwise")
        self._file.seek(0)
        for number, line in enumerate(iter(self._file.readline, b""), 1):
            if not line.endswith(b"\n"):  # cut short by a kill, unless an editor dropped the last line break
                with suppress(json.JSONDecodeError, UnicodeError, RecursionError):
                    json.loads(line)
                    self._check_run(self._parse(number, line)["run"])
                return
            if line.strip():
                yield self._parse(number, line)
                self._end = self._file.tell()

    def _parse(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            result: dict[str, Any] = json.loads(line)
            version = result["results_version"]
            if version == VERSION:
                dict(result["run"]["options"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._refusal(f"is damaged at line {number}; delete from that line on to keep the rest") from None
        if version != VERSION:
            raise FormatError(
                f"{self._path} has results version {version!r}, and this headwise reads versions up to {VERSION}; "
                "upgrade headwise"
            )
        return result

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
