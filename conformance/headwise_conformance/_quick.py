"""The rule by which `--quick` chooses its cases.

A backend may compile each shape, while other values and options on a known shape cost little. So most cases are on the
few shapes of each table's `typical` rows. Other shapes, and sequences of calls, are for the kernels that a backend
has written itself: headwise's defaults neither branch on size nor keep anything between calls.
"""

from collections.abc import Iterator
from functools import cache
from itertools import cycle, zip_longest

from headwise_conformance._case import ALL, Case, written
from headwise_conformance._covering import cheapest
from headwise_conformance._row_cases import SEQUENCES, WITH_LARGE, by_name, row_case, with_profiles
from headwise_conformance._tables import KERNELS, TABLES
from headwise_conformance._tables.table import Table, Values

_MAX_REPEATED_COST = 50.0  # of a row whose calls are made many times
_MAX_SIZE = 4  # of a case with values of its own
_STAND_INS = {"float32": ("float16", "bfloat16"), "float16": ("bfloat16",)}
_PHASES = 3  # a prompt, a prompt after a prefix and a step, or as many typical rows as there are


@cache
def quick_cases(own_kernels: frozenset[str] = frozenset(KERNELS), dtypes: tuple[str, ...] = ALL) -> list[Case]:
    """`dtypes` are the device's."""
    found = list(_written())
    for table in TABLES.values():
        is_own = not own_kernels.isdisjoint(table.kernels)
        if is_own or table.kernels != ("replay",):  # without one, a step only calls the other kernels
            found += _on_typical_shapes(table)
        if is_own:
            found += _on_other_shapes(table)
    return list(dict.fromkeys(_in_one_of(dtypes, case) for case in found))


def _in_one_of(dtypes: tuple[str, ...], case: Case) -> Case:
    """A kernel that has only 16 bits, or only bfloat16 of the two, gets the same rows in what it has."""
    stand_ins = (dtype for dtype in _STAND_INS.get(case.dtype, ()) if dtype in dtypes)
    if case.dtype in dtypes or (dtype := next(stand_ins, None)) is None:
        return case
    name = f"{case.name.rpartition('/')[0]}/{dtype}"
    return written().get(name) or by_name(name) or case


def _written() -> Iterator[Case]:
    """The array methods, the errors, and the extremes that are tiny or about 16 bits: each in its first dtype."""
    first: dict[str, Case] = {}
    for case in written().values():
        first.setdefault(case.name.rpartition("/")[0], case)
    for case in first.values():
        is_cheap_extreme = case.group == "extremes" and (case.size <= _MAX_SIZE or case.dtype == "float16")
        if is_cheap_extreme or case.group == "errors" or "/arrays/" in case.name:
            yield case
    yield from (case for case in written().values() if case.name.endswith("zero_denominator/float16"))


def _on_typical_shapes(table: Table) -> Iterator[Case]:
    """Every dtype, every profile in every phase, and every value of every option."""
    typical = [table.row(text) for text in table.typical]
    for dtype in table.dtypes:
        yield from (row_case(table, row, dtype) for row in typical[: None if dtype == "float32" else 1])
    if table.family == "kernel":
        rows = [*with_profiles(table, typical[:_PHASES]), *_with_options(table, typical)]
        yield from (row_case(table, row, "float32") for row in rows)
    if "float16" in table.dtypes and table.fast_paths:  # its range is the narrowest
        rows = [*with_profiles(table, typical[:1]), *_with_options(table, typical[:1], 1)]
        yield from (row_case(table, row, "float16") for row in rows if row["profile"] not in ("nan", "last_token"))


def _on_other_shapes(table: Table) -> Iterator[Case]:
    """Each kind of strides, the sequences of calls, each size at its largest, the first corner, and models' calls."""
    strided = (case for case in written().values() if (case.group, case.table) == ("strides", table.name))
    yield from {case.name.split("/")[-2]: case for case in strided if case.dtype == "float32"}.values()
    typical = [table.row(text) for text in table.typical]
    repeated = next((row for row in typical if table.cost(row) <= _MAX_REPEATED_COST), typical[0])
    yield from (row_case(table, repeated, "float32", check) for check in SEQUENCES)
    for row in (_repeatable(table, row) for row in typical):
        yield from (row_case(table, row, "float32", check) for check in ("calls/in_place", "calls/varied"))
    for row in map(table.row, table.large):
        yield from (row_case(table, row, "float32", check) for check in WITH_LARGE)
    corner = [table.plainest | part for part in table.corners[:1]]
    for row in (*_largest(table), *corner, *_with_options(table, corner, 1)):
        yield row_case(table, row, "float32")
    for row in map(table.row, table.of_models):
        yield row_case(table, row, "float32")
        if row["profile"] != "usual" or row.get("pads", "none") != "none":  # 16-bit kernels are written apart
            yield row_case(table, row, "float16")


def _repeatable(table: Table, row: Values) -> Values:
    """With its first sizes, such as the batch and the heads, at their plainest until it is cheap enough."""
    for name in table.sizes:
        if table.cost(row) > _MAX_REPEATED_COST and table.allows(smaller := row | {name: table.plainest[name]}):
            row = smaller
    return row


def _with_options(table: Table, rows: list[Values], count: int | None = None) -> Iterator[Values]:
    """The first `count` values of each option that turn it on, on `rows` in turn.

    Attention's fast paths ask that other options be off, so there each comes alone. Elsewhere they come together.
    """
    values = {name: table.dimensions[name][1:][:count] for name in reversed(table.options)}
    if table.name == "attention":
        changes = [{name: value} for name in values for value in values[name]]
    else:
        changes = [dict(zip(values, each, strict=True)) for each in zip_longest(*values.values())]
    for row, change in zip(cycle(rows[:_PHASES] if table.name == "attention" else rows), changes):
        for name, value in change.items():
            if value is not None and table.allows(row | {name: value}):
                row = row | {name: value}
        yield row


def _largest(table: Table) -> list[Values]:
    """Sizes share a row while its cost is within the table's limit."""
    rows: list[Values] = []
    for name in table.sizes:
        part = {name: max(table.dimensions[name], key=lambda value: value if isinstance(value, int) else 0)}
        shared = (row for row in rows if table.allows(row | part) and table.cost(row | part) <= table.limit)
        if row := next(shared, None):
            row.update(part)
        elif (row := cheapest(table, part)) and table.cost(row) <= 2 * table.limit:
            rows.append(row)
    return rows
