"""The rows of a CSV or TSV file, as the csv module reads them."""

import csv
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from headwise import FormatError
from headwise_models._datasets.lines import MOST_CHARACTERS, TOO_LONG, Line

HEAD_LINES = 50
MOST_SCANNED = 1 << 25  # characters of a row that is too long, in search of its end
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # no usable line holds it
_BAD_QUOTE = (
    'a cell starts with a quote that does not close at its end; a quote inside a quoted cell is written "", and for a '
    "file that quotes nothing there is --input-format unquoted"
)


class Record(NamedTuple):
    """The values of a row by name, or the `error` that kept them from being read."""

    line: int
    values: dict[str, Any]
    error: str | None = None


def find_name(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that is among `names`: exactly, or else whatever its case and the spaces around it."""
    for name in wanted:
        if name in names:
            return name
        if alike := [other for other in names if other.strip().casefold() == name.strip().casefold()]:
            return alike[0]
    return None


def no_such_column(path: str, wanted: Sequence[str], found: str) -> FormatError:
    return FormatError(f"{path} has no column {' or '.join(map(repr, wanted))}; {found}. Name one with --column")


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter, as when a person types the file


def find_header(head: Sequence[Line], wanted: Sequence[str]) -> Header | None:
    """The first line that names a wanted column. What stands above it is a title, unless it is as wide."""
    above = ""
    for line in head:
        for delimiter in _DELIMITERS:
            cells = _split(line.text, delimiter)
            names = [cell.strip() for cell in cells]
            if find_name(names, wanted) is None:
                continue
            over = _split(above, delimiter)
            if len(over) >= len(names) > 1 and all(cell.strip() for cell in over) and f"{delimiter} " not in above:
                return None  # this is a row of data, in which some value is "text"
            if len(names) == 1:  # a spreadsheet that separates by semicolons leaves commas bare, and the reverse
                return Header(line.number, names, _NO_DELIMITER, False)
            return Header(line.number, names, delimiter, line.text.count(f"{delimiter} ") >= line.text.count(delimiter))
        above = line.text
    return None


def csv_records(lines: Iterator[Line], path: str, wanted: Sequence[str], kind: str) -> Iterator[Record]:
    """`kind` is "csv", "tsv", "unquoted", or "table" for a file whose delimiter is all that tells of its quoting."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_SCANNED))
    head: list[Line] = []
    header = None
    for line in islice(lines, HEAD_LINES):
        head.append(line)
        if header := find_header(head, wanted):
            break
        if line.error:
            raise FormatError(f"{path}, line {line.number}: {line.error}")
    filled = [line for line in head if line.text.strip(f"{_DELIMITERS} \n")]
    if header is None:
        if filled:
            raise no_such_column(path, wanted, f"its first line is {filled[0].text.strip()[:200]!r}")
        return
    if head[-1].error:
        raise FormatError(f"{path}, line {header.line}: {head[-1].error}")
    if any(not line.text.startswith("sep=") for line in filled[:-1]):
        warnings.warn(f"{path}: the header is on line {header.line}, and what is above it is left out", stacklevel=1)
    is_tsv = kind == "tsv" or (kind == "table" and header.delimiter in "\t|")
    rows = _rows(chain(head[-1:], lines), path, header, is_quoted=kind != "unquoted", may_be_unquoted=is_tsv)
    headings = [cell.strip() for cell in next(rows)[1]]  # a heading may go on in the next line
    names = _distinct(headings)
    if headings.count(column := find_name(headings, wanted) or "") > 1:
        raise FormatError(f"{path}, line {header.line}: two columns are named {column!r}; rename one")
    for number, cells, error in rows:
        if error is None and any(cell.strip() for cell in cells[len(names) :]):
            error = f"it has {len(cells)} cells, and the header has {len(names)}; put quotes around a cell's text"
        if error is None and len(headings) == 1 and [cell.strip() for cell in cells] == headings:
            error = "it may be a prompt or the header again; with a second column, the two can be told apart"
        if error is not None:
            yield Record(number, {}, error)
        elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != headings:
            padded = zip(names, headings, chain(cells, [""] * len(names)), strict=False)
            yield Record(number, {name: cell for name, heading, cell in padded if heading or cell})


def _split(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text.removesuffix("\n")], delimiter=delimiter), []) if len(text) < 100_000 else []


def _distinct(headings: Sequence[str]) -> list[str]:
    """A column with no heading, or with that of an earlier one, is named by its place."""
    names: dict[str, None] = {}
    for place, heading in enumerate(headings, 1):
        name = heading
        while not name or name in names:
            name = f"{name} (column {place})" if name else f"column {place}"
        names[name] = None
    return list(names)


def _rows(
    lines: Iterator[Line], path: str, header: Header, *, is_quoted: bool, may_be_unquoted: bool
) -> Iterator[tuple[int, list[str], str | None]]:
    """The first line, the cells and the error of each row. It stops where it is not certain that a row ends."""
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.spaced}
    dialect["quoting"] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    first, error, row = header.line, None, io.StringIO()

    def texts() -> Iterator[str]:
        nonlocal error
        for line in lines:
            if line.error == TOO_LONG or row.tell() + len(line.text) > MOST_SCANNED:
                raise FormatError(f"{path}, line {first}: the row goes on for over {MOST_SCANNED:,} characters")
            error = error or line.error
            row.write(line.text)
            yield line.text

    # A badly quoted line is one bad row, unless an odd quote soon after shows that its cell went on. So rows wait.
    waiting, suspect, room = [], 0, 0
    for cells in csv.reader(texts(), **dialect):
        text = row.getvalue()
        count, quotes = text.count("\n"), text.count('"') * is_quoted
        if is_malformed := quotes and not _is_well_quoted(text, dialect):
            error, suspect, room = _BAD_QUOTE, suspect if room > 0 else first, MOST_CHARACTERS
        if (room > 0 and quotes % 2) or (is_malformed and (may_be_unquoted or count > 1)):
            raise FormatError(f"{path}, line {suspect}: {_BAD_QUOTE}")
        if quotes and may_be_unquoted and _could_be_unquoted(text, cells, header):
            raise FormatError(
                f"{path}, line {first}: quotes enclose a tab, a bar or a line break, but may be only text; say which "
                "with --input-format csv, if they enclose a cell, or --input-format unquoted"
            )
        waiting.append((first, cells, TOO_LONG if len(text) > MOST_CHARACTERS + 1 else error))
        first, error, row, room = first + count, None, io.StringIO(), room - len(text)
        if room <= 0:
            yield from waiting
            waiting.clear()
    yield from waiting


def _is_well_quoted(text: str, dialect: dict[str, Any]) -> bool:
    try:
        next(csv.reader([text], strict=True, **dialect))
    except csv.Error:
        return False
    return True


def _could_be_unquoted(text: str, cells: Sequence[str], header: Header) -> bool:
    """Whether a row would be cut in other places if its quotes were only text, and still fit the header."""
    if header.delimiter == _NO_DELIMITER:
        return text.count("\n") > 1
    widths = [line.count(header.delimiter) + 1 for line in text[:-1].split("\n")]
    if len(widths) > 1 and set(widths) == {len(header.cells)}:
        return True
    return max(widths) <= len(header.cells) and any(header.delimiter in cell for cell in cells)
