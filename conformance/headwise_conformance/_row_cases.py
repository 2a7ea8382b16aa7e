"""The cases that are drawn from the tables. A name spells its whole row, so any row can be run by name."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, cycle
from random import Random

from headwise_conformance._case import Case
from headwise_conformance._checks import calls
from headwise_conformance._covering import cheapest, each_pair, each_value
from headwise_conformance._tables import TABLES
from headwise_conformance._tables.table import Table, Values

_PROFILE_LIMIT = 12.0
_CALLS_LIMIT = 15.0  # these checks make a row's calls many times
_FURTHER = 8  # how many times as much the rows of other sets may cost
_TYPICAL_ONLY = ("calls/deep", "calls/leftovers", "calls/threads")
_OF_PASSES = ("nan", "last_token")  # these profiles change which passes run, and come on the typical rows alone
WITH_LARGE = ("calls/in_place", "calls/deep")
_CALLS_DTYPES = ("float32", "float16")
_MAX_SHRINKS = 150

_CHECKS = {
    "sizes": calls.once,
    "values": calls.once,
    "calls/in_place": calls.in_place,
    "calls/varied": calls.varied,
    "calls/threads": calls.threads,
    "calls/deep": calls.deep,
    "calls/leftovers": calls.leftovers,
}
SEQUENCES = tuple(check for check in _CHECKS if check.startswith("calls/"))


def row_case(table: Table, row: Values, dtype: str, check: str = "sizes") -> Case:
    """A single call is in the group `values` if it has a profile, and otherwise in `sizes`."""
    check = check if check in SEQUENCES else "sizes" if row["profile"] == "usual" else "values"
    name = f"{check}/{table.subject}/{table.spell(row)}/{dtype}"
    return Case(name, table.size(row), partial(_CHECKS[check], table, row), table.name)


def parts_of(name: str) -> tuple[Table, Values, str, str] | None:
    if name.count("/") < 3:
        return None
    check, subject, text, dtype = name.rsplit("/", 3)
    table = TABLES.get(subject.partition(".")[2])
    if table is None or check not in _CHECKS or subject != table.subject or dtype not in table.dtypes:
        return None
    row = table.read(text)
    return None if row is None else (table, row, dtype, check)


def by_name(name: str) -> Case | None:
    parts = parts_of(name)
    return parts and row_case(*parts)


def covering(seed: int = 0) -> Iterator[Case]:
    """Pairs meet in float32 and in each 16-bit dtype, where backends have their fast paths. Seed 0 is the fixed set."""
    for table in TABLES.values():
        factor = _FURTHER if seed else 1
        rows = [*each_pair(table, seed, factor * table.limit), *map(table.row, (*table.edges, *table.of_models))]
        for row in _moved(table, [*rows, *_profiled(table, seed, factor * _PROFILE_LIMIT)], seed):
            yield from (row_case(table, row, dtype) for dtype in table.dtypes if dtype != "float64")
        if "float64" in table.dtypes:
            rows = [
                *each_value(table, seed, factor * table.limit),
                *with_profiles(table, [table.row(table.typical[0])]),
            ]
            yield from (row_case(table, row, "float64") for row in _moved(table, rows, seed))
        for index, check in enumerate(SEQUENCES):
            rows = [*map(table.row, table.typical)]
            if (table.draws_calls and check not in _TYPICAL_ONLY) or seed:
                rows += each_value(table, seed + index, factor * _CALLS_LIMIT)
            rows = [*_moved(table, rows, seed), *map(table.row, table.large if check in WITH_LARGE else ())]
            yield from (
                row_case(table, r, dtype, check) for r in rows for dtype in table.dtypes if dtype in _CALLS_DTYPES
            )


def with_profiles(table: Table, rows: Sequence[Values]) -> Iterator[Values]:
    """Each row with each profile. Faint and strong signals take turns among them."""
    for turn, row in enumerate(rows):
        for index, profile in enumerate(table.profiles):
            signal = table.known["signal"][(turn + index) % 3] if table.has_gradients and profile != "nan" else "usual"
            yield row | {"profile": profile, "signal": signal}


def _profiled(table: Table, seed: int, limit: float) -> Iterator[Values]:
    """Each profile on each fast path and in each phase; with each option alone; and with every cheap value."""
    typical = [*map(table.row, table.typical)]
    paths = filter(None, (cheapest(table, part) for part in (*table.fast_paths, *table.corners[:1])))
    yield from with_profiles(table, typical)
    others = with_profiles(
        table, [*(row for row in paths if table.cost(row) <= table.limit), *map(table.row, table.large)]
    )
    yield from (row for row in others if row["profile"] not in _OF_PASSES)
    turns = cycle(typical)
    for index, profile in enumerate(profile for profile in table.profiles if profile not in _OF_PASSES):
        alone = (next(turns) | {name: table.dimensions[name][1]} for name in table.options)
        rows = [*filter(table.allows, alone), *each_value(table, seed + index, limit)]
        yield from (row | {"profile": profile} for row in rows)


def worth_timing() -> Iterator[Case]:
    for table in (table for table in TABLES.values() if table.kernels):
        rows = [*map(table.row, (*table.typical, *table.large)), *(table.plainest | part for part in table.corners)]
        yield from (row_case(table, row, dtype) for row in rows for dtype in table.dtypes if dtype != "float64")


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


def stand_ins(name: str) -> Iterator[Case]:
    """For a call of a model, the cases with its shapes and options, on the table's own values."""
    _, subject, text, _, dtype = name.split("/")
    table = TABLES[subject.partition(".")[2]]
    return (row_case(table, table.row(text) | {"profile": each}, dtype) for each in table.known["profile"])


def shrunk(name: str, fails: Callable[[Case], bool]) -> str:
    """The name of a case that fails as `name` does, in which no one value can be plainer or smaller."""
    start = next((case.name for case in stand_ins(name) if fails(case)), name) if name.startswith("model/") else name
    if (parts := parts_of(start)) is None:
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
