"""The lines of a text file, one at a time, none longer than the limit."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from headwise import ConfigError, FileError, FormatError, MissingFileError

MOST_CHARACTERS = 1_000_000
TOO_LONG = f"it is longer than the limit of {MOST_CHARACTERS:,} characters"
_UNDECODED = re.compile("[\udc80-\udcff]")
_NAME_IT = "name the file's encoding with --encoding, such as cp1252 or utf-16"


class Line(NamedTuple):
    """`text` ends in "\\n" whatever the file has there. `error` says why the line cannot be used."""

    number: int
    text: str
    error: str | None = None


@contextmanager
def open_lines(path: str, encoding: str) -> Iterator[Iterator[Line]]:
    with open_text(path, encoding) as file:
        yield lines_of(file, path, encoding)


def open_text(path: str, encoding: str) -> TextIO:
    """`path` may be "-", for standard input."""
    source = sys.stdin.fileno() if path == "-" else Path(path).expanduser()
    try:
        return open(source, encoding=encoding, errors="surrogateescape", closefd=path != "-")
    except LookupError:
        raise ConfigError(f"{encoding!r} is not a text encoding; {_NAME_IT}") from None
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot read {path}: {error.strerror}") from error


def checked_line(number: int, text: str, encoding: str) -> Line:
    error = "it holds a NUL character" if "\0" in text else None
    return Line(number, text, f"it is not {encoding} text; {_NAME_IT}" if _UNDECODED.search(text) else error)


@contextmanager
def read_errors(path: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise FormatError(f"{path} is not {encoding} text ({error}); {_NAME_IT}") from error
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def lines_of(file: TextIO, path: str, encoding: str, limit: int = MOST_CHARACTERS) -> Iterator[Line]:
    number = 0
    with read_errors(path, encoding):
        while text := file.readline(limit + 1):
            number += 1
            if number <= 2 and (text[0] == "\0" or 4 * text.count("\0") > len(text)):
                raise FormatError(f"{path} is not {encoding} text; if it is text at all, {_NAME_IT}")
            if len(text) > limit and not text.endswith("\n"):
                yield Line(number, "", TOO_LONG)
                while text and not text.endswith("\n"):
                    text = file.readline(MOST_CHARACTERS)
                continue
            # Files that were joined have a byte-order mark at each seam.
            yield checked_line(number, text.removeprefix("\ufeff").removesuffix("\n") + "\n", encoding)
