"""Draws rows from a table until every pair of its values has met, at as little cost as it can.

The covering-array libraries keep the count of rows low. Here rows differ in cost ten-thousandfold, so it is the total
cost that must stay low; and the rows are names of cases, which must not change with a library's version.
"""

from collections.abc import Iterable, Iterator
from random import Random

from headwise_conformance._tables.table import Table, Value, Values

Item = tuple[str, Value]

_CHEAP = 10.0  # any row may cost this much
_HEADROOM = 1.2  # and a costlier one this much more than the values that it is there for


def each_value(table: Table, seed: int, limit: float) -> list[Values]:
    """Rows in which every value that costs no more than `limit` comes up."""
    return list(_Draw(table, seed, 1).rows(table.singles(), limit))


def each_pair(table: Table, seed: int, limit: float) -> list[Values]:
    """The `required` rows, and more until every value has come up, and each pair or fast path within `limit`."""
    draw = _Draw(table, seed, 2)
    rows = [draw.filled(part, row) for part in table.required() if (row := cheapest(table, part))]
    rows += draw.rows(table.pairs(), limit)
    for part in table.on_fast_paths():
        row = None if any(part.items() <= row.items() for row in rows) else cheapest(table, part)
        rows += [row] if row and table.cost(row) <= limit else []  # unfilled, so that its other options are off
    missing = [part for part in table.singles() if not any(part.items() <= row.items() for row in rows)]
    rows += [draw.filled(part, row) for part in missing if (row := cheapest(table, part))]
    return rows + list(filter(table.allows, (table.plainest | part for part in table.in_corners())))


def cheapest(table: Table, part: Values) -> Values | None:
    """A valid row with these values: the plainest, or one value away from it. None if they cannot go together."""
    plain = table.plainest | part
    if table.allows(plain) and table.cost(plain) <= _CHEAP:
        return plain
    near = (plain | {name: value} for name in table.flexible if name not in part for value in table.dimensions[name])
    return min(filter(table.allows, (plain, *near)), key=table.cost, default=None)


class _Draw:
    """`met` has, for each value, those that it has shared a row with."""

    def __init__(self, table: Table, seed: int, strength: int) -> None:
        self.table, self.strength = table, strength
        self.chance = Random(f"{table.name} {seed}").random  # the one method whose stream Python keeps the same
        self.met: dict[Item, set[Item]] = {
            (name, value): set() for name, values in table.dimensions.items() for value in values
        }

    def rows(self, parts: Iterable[Values], limit: float) -> Iterator[Values]:
        """The costliest come first, since cheap values ride along with them."""
        wanted = [(part, row) for part in parts if not self._has_met(part) and (row := cheapest(self.table, part))]
        for part, row in sorted(wanted, key=lambda each: (-self.table.cost(each[1]), self.chance())):
            if not self._has_met(part) and self.table.cost(row) <= limit:
                yield self.filled(part, row)

    def filled(self, part: Values, row: Values) -> Values:
        """Give each dimension outside `part` the affordable value that meets the most new ones."""
        table, budget = self.table, max(_CHEAP, _HEADROOM * self.table.cost(row))
        for name in sorted((name for name in table.dimensions if name not in part), key=lambda _: self.chance()):
            others = {item for item in row.items() if item[0] != name}
            gains = {value: self._gain((name, value), others) + self.chance() for value in table.dimensions[name]}
            for value in sorted(gains, key=gains.__getitem__, reverse=True):
                if gains[value] < 1 and name in table.options:
                    break  # a fast path is taken where options are off
                if table.allows(other := row | {name: value}) and table.cost(other) <= budget:
                    row = other
                    break
        for item in row.items() & self.met.keys():
            self.met[item].update(row.items())
        return row

    def _gain(self, item: Item, others: set[Item]) -> int:
        return len(others - self.met[item]) if self.strength == 2 else not self.met[item]

    def _has_met(self, part: Values) -> bool:
        first, *rest = part.items()
        return self.met[first].issuperset([first, *rest])
