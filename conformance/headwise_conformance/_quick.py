"""The rule by which `--quick` chooses its cases. It spends few shapes, since a backend may compile each one."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import cycle, islice

from headwise_conformance._case import OPT_IN, Case, written
from headwise_conformance._covering import cheapest
from headwise_conformance._row_cases import SEQUENCES, row_case
from headwise_conformance._tables import TABLES
from headwise_conformance._tables.table import Table, Values


@cache
def quick_cases() -> list[Case]:
    return list(dict.fromkeys([*_written(), *(case for table in TABLES.values() for case in _of_table(table))]))


def _written() -> Iterator[Case]:
    """The cases with values of their own, and each generic check once, on a small row.

    Caches are left to their table, since every split of a sequence has other shapes.
    """
    seen = set()
    for case in written().values():
        group, subject, *rest = case.name.split("/")
        is_generic = "._checks." in getattr(case._check, "func", case._check).__module__
        dtypes = ("float32", "float16") if group == "extremes" else ("float32",)
        key = (group, *rest) if is_generic else case.name
        wanted = subject.startswith("kernel.") if is_generic else group != "cache" and OPT_IN not in case.name
        if wanted and case.dtype in dtypes and key not in seen:
            seen.add(key)
            yield case


def _of_table(table: Table) -> Iterator[Case]:
    typical = [table.row(text) for text in table.typical]
    for dtype in table.dtypes:
        yield from (row_case(table, row, dtype) for row in typical[: 1 if dtype == "float64" else None])
    if table.family == "layer":
        return
    yield from (row_case(table, row, "float32") for row in _options(table, typical))
    for check in SEQUENCES:
        yield row_case(table, typical[0], "float32", check)
    for row in (*_largest(table), *_corner(table)):
        yield row_case(table, row, "float32")


def _options(table: Table, typical: list[Values]) -> Iterator[Values]:
    """Each value of each option, on the typical rows in turn."""
    turns = cycle(typical)
    for name in table.options:
        for value in table.dimensions[name][1:]:
            yield from _first_allowed(table, (row | {name: value} for row in islice(turns, len(typical))))


def _largest(table: Table) -> list[Values]:
    """Each size at its largest. Sizes share a row while its cost stays within the table's limit."""
    rows: list[Values] = []
    for name in table.sizes:
        part = {name: max(table.dimensions[name], key=lambda value: value if isinstance(value, int) else 0)}
        shared = (row for row in rows if table.allows(row | part) and table.cost(row | part) <= table.limit)
        if row := next(shared, None):
            row.update(part)
        elif (row := cheapest(table, part)) and table.cost(row) <= 2 * table.limit:
            rows.append(row)
    return rows


def _corner(table: Table) -> Iterator[Values]:
    """The first corner, plain and with as many options as go together."""
    for corner in table.corners[:1]:
        yield (row := table.plainest | corner)
        for name in reversed(table.options):
            row = next(iter(_first_allowed(table, [row | {name: table.dimensions[name][1]} | corner])), row)
        yield row


def _first_allowed(table: Table, rows: Iterable[Values]) -> Iterable[Values]:
    return islice(filter(table.allows, rows), 1)
