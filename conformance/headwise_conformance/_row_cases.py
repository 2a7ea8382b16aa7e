"""The cases that are drawn from the tables. A name spells its whole row, so any row can be run by name."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from random import Random

from headwise_conformance._case import Case
from headwise_conformance._checks import calls
from headwise_conformance._covering import each_pair, each_value
from headwise_conformance._tables import TABLES
from headwise_conformance._tables.table import Table, Values

_CALLS_LIMIT = 15.0  # these checks make a row's calls many times
_FURTHER = 8  # how many times as much the rows of other sets may cost
_CALLS_DTYPES = ("float32", "float16")
_MAX_SHRINKS = 150

_CHECKS = {
    "sizes": calls.once,
    "calls/in_place": calls.in_place,
    "calls/varied": calls.varied,
    "calls/threads": calls.threads,
}
SEQUENCES = tuple(_CHECKS)[1:]


def row_case(table: Table, row: Values, dtype: str, check: str = "sizes") -> Case:
    name = f"{check}/{table.subject}/{table.spell(row)}/{dtype}"
    return Case(name, table.size(row), partial(_CHECKS[check], table, row))


def _parts(name: str) -> tuple[Table, Values, str, str] | None:
    if name.count("/") < 3:
        return None
    check, subject, text, dtype = name.rsplit("/", 3)
    table = TABLES.get(subject.partition(".")[2])
    if table is None or check not in _CHECKS or subject != table.subject or dtype not in table.dtypes:
        return None
    row = table.read(text)
    return None if row is None else (table, row, dtype, check)


def by_name(name: str) -> Case | None:
    parts = _parts(name)
    return parts and row_case(*parts)


def covering(seed: int = 0) -> Iterator[Case]:
    """Pairs meet in float32 and in each 16-bit dtype, where backends have their fast paths. Seed 0 is the fixed set."""
    for table in TABLES.values():
        limit, calls_limit = (_FURTHER * each if seed else each for each in (table.limit, _CALLS_LIMIT))
        for row in _moved(table, each_pair(table, seed, limit), seed):
            yield from (row_case(table, row, dtype) for dtype in table.dtypes if dtype != "float64")
        for row in _moved(table, each_value(table, seed, limit), seed) if "float64" in table.dtypes else ():
            yield row_case(table, row, "float64")
        for index, check in enumerate(SEQUENCES):
            typical = map(table.row, table.typical)
            drawn = each_value(table, seed + index, calls_limit) if table.draws_calls or seed else []
            for row in _moved(table, [*typical, *drawn], seed):
                yield from (row_case(table, row, dtype, check) for dtype in table.dtypes if dtype in _CALLS_DTYPES)
            for row in map(table.row, table.large if check != "calls/threads" else ()):
                yield from (row_case(table, row, dtype, check) for dtype in table.dtypes if dtype in _CALLS_DTYPES)


def further(seed: int, endless: bool) -> Iterator[list[Case]]:
    """Other covering sets, each shuffled so that a short run reaches every kernel."""
    for each in count(seed + 1) if endless else (seed + 1,):
        chance = Random(each).random
        yield sorted({case.name: case for case in covering(each)}.values(), key=lambda _: chance())


def _moved(table: Table, drawn: Sequence[Values], seed: int) -> Iterator[Values]:
    """Outside the fixed set, some rows also come with one size moved off the table's values."""
    chance = Random(seed).random
    for row in drawn:
        yield row
        name = table.sizes[int(chance() * len(table.sizes))]
        if seed and isinstance(row[name], int) and row[name] > 4:
            other = row | {name: round(row[name] * (0.6 + 0.6 * chance()))}
            if table.allows(other):
                yield other


def shrunk(name: str, fails: Callable[[Case], bool]) -> str:
    """The name of a case that fails as `name` does, in which no one value can be plainer or smaller."""
    if (parts := _parts(name)) is None:
        return name
    table, row, dtype, check = parts
    verdicts: dict[str, bool] = {}

    def take(dimension: str, value: object) -> bool:
        other = row | {dimension: value}
        if not table.allows(other) or table.cost(other) > 2 * table.cost(row):
            return False
        case = row_case(table, other, dtype, check)
        if case.name not in verdicts:
            verdicts[case.name] = len(verdicts) < _MAX_SHRINKS and fails(case)
        if verdicts[case.name]:
            row[dimension] = value
        return verdicts[case.name]

    before = None
    while row != before:
        before = dict(row)
        for dimension, plain in table.plainest.items():
            if row[dimension] != plain:
                take(dimension, plain)
        if row != before:
            continue
        for dimension in table.sizes:
            if isinstance(row[dimension], int) and row[dimension] != table.plainest[dimension]:
                listed = sorted(v for v in table.dimensions[dimension] if isinstance(v, int) and 0 < v < row[dimension])
                any(take(dimension, value) for value in listed)
                passing = max((value for value in listed if value < row[dimension]), default=row[dimension])
                while row[dimension] - passing > 1:
                    if not take(dimension, middle := (passing + row[dimension]) // 2):
                        passing = middle
    return row_case(table, row, dtype, check).name
