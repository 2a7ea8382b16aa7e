"""CSV and TSV, as spreadsheets save them."""

import csv
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from headwise import FormatError
from headwise_models._datasets.lines import MOST_CHARACTERS, Line

HEAD_LINES = 50
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # no usable line holds it


class Record(NamedTuple):
    """The values of a row by name, or the `fault` that kept them from being read."""

    line: int
    values: dict[str, Any]
    fault: str | None = None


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


def table_records(lines: Iterator[Line], path: str, wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_CHARACTERS))
    head: list[Line] = []
    header = None
    for line in islice(lines, HEAD_LINES):
        head.append(line)
        if header := find_header(head, wanted):
            break
        if line.fault:
            raise FormatError(f"{path}, line {line.number}: {line.fault}")
    filled = [line for line in head if line.text.strip(f"{_DELIMITERS} \n")]
    if header is None:
        if filled:
            raise no_such_column(path, wanted, f"its first line is {filled[0].text.strip()[:200]!r}")
        return
    if head[-1].fault:
        raise FormatError(f"{path}, line {header.line}: {head[-1].fault}")
    if any(not line.text.startswith("sep=") for line in filled[:-1]):
        warnings.warn(f"{path}: the header is on line {header.line}, and what is above it is left out", stacklevel=1)
    rows = _rows(chain(head[-1:], lines), header)
    headings = [cell.strip() for cell in next(rows)[1]] or header.cells  # a heading may go on in the next line
    names = _distinct(headings)
    if headings.count(column := find_name(headings, wanted) or "") > 1:
        raise FormatError(f"{path}, line {header.line}: two columns are named {column!r}; rename one")
    for number, cells, fault in rows:
        if fault is None and any(cell.strip() for cell in cells[len(names) :]):
            fault = f"it has {len(cells)} cells, and the header has {len(names)}; put quotes around a cell's text"
        if fault is not None:
            yield Record(number, {}, fault)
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


def _rows(lines: Iterator[Line], header: Header) -> Iterator[tuple[int, list[str], str | None]]:
    """The first line, the cells and the fault of each row. The lines that a stray quote took in are read again."""
    unread: deque[Line] = deque()
    taken: list[Line] = []

    def following() -> Iterator[str]:
        size = 0
        while size <= MOST_CHARACTERS and (line := unread.popleft() if unread else next(lines, None)):
            taken.append(line)
            size += len(line.text)
            yield line.text

    while True:
        taken.clear()
        reader = csv.reader(following(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
        try:
            if (cells := next(reader, None)) is None:
                return
            yield taken[0].number, cells, next((line.fault for line in taken if line.fault), None)
        except csv.Error:
            first = taken[0]
            unread.extendleft(reversed(taken[1:]))
            if header.delimiter in ("\t", _NO_DELIMITER) and len(taken) == 1:  # such files often quote nothing
                yield first.number, first.text[:-1].split(header.delimiter), first.fault
            else:
                fault = (
                    f"a cell starts with a quote that does not close at its end, or within {MOST_CHARACTERS:,} "
                    'characters; a quote inside a quoted cell is written ""'
                )
                yield first.number, [], first.fault or fault
