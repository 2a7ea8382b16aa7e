"""Which cases a run has."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import headwise as hw
from headwise._internal.checks import one_of, positive_number, whole_number
from headwise_conformance import _row_cases
from headwise_conformance._case import ALL, GROUPS, OPT_IN, Case, matches, written
from headwise_conformance._quick import quick_cases
from headwise_conformance._replay import Replay
from headwise_conformance._tables import KERNELS, TABLES

Patterns = str | Sequence[str]


def cases(
    pattern: Patterns = (),
    *,
    max_size: int | None = None,
    exclude: Patterns = (),
    quick: bool = False,
    kernel: Patterns = (),
) -> list[Case]:
    """The cases that match the pattern, or any of several, and none in `exclude`. By default, all.

    `max_size` leaves out larger ones, and `quick` all but the short list. `kernel` keeps those that call
    that method of a backend directly. Whole names come in the order given.
    """
    return Selection(listed(pattern), listed(exclude), max_size, quick, kernels=listed(kernel)).fixed()


def listed(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def by_name(name: str) -> Case | None:
    return written().get(name) or _row_cases.by_name(name)


@dataclass(frozen=True)
class Selection:
    """Attributes:
    pool: names to choose from, in place of the whole suite.
    source: the options of the command that give that pool.
    until: the name of the last case.
    kernels: methods of a backend, one of which a case must call directly.
    replay: a checkpoint, whose calls take the place of the suite.
    uncovered: for one attention function, the dimensions that it has no parameter for.
    timed: whether the run is for times, so that it has the rows of real sizes unless others are asked for.
    own_kernels: those that the backend has written itself, on which `quick` spends more.
    dtypes: the device's, to which `quick` moves its cases.
    """

    patterns: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    max_size: int | None = None
    quick: bool = False
    seed: int | None = None
    minutes: float | None = None
    pool: tuple[str, ...] | None = None
    source: tuple[str, ...] = ()
    until: str | None = None
    kernels: tuple[str, ...] = ()
    replay: Replay | None = None
    uncovered: Sequence[str] | None = None
    timed: bool = False
    own_kernels: frozenset[str] = frozenset(KERNELS)
    dtypes: tuple[str, ...] = ALL

    def __post_init__(self) -> None:
        for kernel in self.kernels:
            one_of("a kernel", kernel, KERNELS)
        if self.quick and self.replay:
            raise hw.ConfigError("quick and model each choose the cases; give one of them")
        if self.minutes is not None:
            positive_number("minutes", self.minutes)
        if self.seed is not None:
            whole_number("seed", self.seed, least=0)
            if self.quick or self.pool is not None or self.replay:
                raise hw.ConfigError("seed and minutes draw their own cases, so they go with no other source of cases")

    def fixed(self) -> list[Case]:
        """The cases, or with a seed those of its first draw."""
        if self.seed is not None:
            return self._kept(self._matching(next(_row_cases.further(self.seed, False))))
        if self.replay:
            return self._kept(self._matching(c for c in self.replay.cases if self.pool is None or c.name in self.pool))
        if self.pool is not None:
            quick = {*quick_cases(), *quick_cases(dtypes=self.dtypes)} if self.quick else None
            pool = [each for each in map(by_name, self.pool) if each and (quick is None or each in quick)]
            return self._kept(self._matching(pool))
        if self.quick:
            return self._kept(self._matching(quick_cases(self.own_kernels, self.dtypes)))
        if self.timed and not self.patterns:
            return self._kept(_row_cases.worth_timing())
        named = {pattern: by_name(pattern.strip().lower()) for pattern in self.patterns}
        whole = [each for each in named.values() if each]
        loose = [pattern for pattern, each in named.items() if not each]
        if whole and not loose:
            return self._kept(whole)
        found = set(chain.from_iterable(map(_found_by, loose or [""])))
        return self._kept([*(each for each in _in_order() if each in found), *whole])

    def stream(self, first: list[Case]) -> Iterator[Case]:
        """`first`, which is `fixed()`, and with `minutes` draw after draw."""
        draws: Iterable[list[Case]] = ()
        if self.seed is not None and self.minutes is not None:
            draws = _row_cases.further(self.seed + 1, True)
        for each in chain(first, chain.from_iterable(self._kept(self._matching(draw)) for draw in draws)):
            yield each
            if each.name == self.until:
                return

    def checked(self) -> list[Case]:
        """`fixed()`, which must have something."""
        if not (chosen := self.fixed()):
            asked = " or ".join(map(repr, self.patterns or ["*"]))
            asked += "" if self.max_size is None else f" with a size of at most {self.max_size}"
            asked += f" outside {' and '.join(map(repr, self.exclude))}" if self.exclude else ""
            asked += f" that calls {' or '.join(self.kernels)}" if self.kernels else ""
            among = (
                self.source
                or (["--model"] if self.replay else [])
                or (["--quick"] if self.quick else [] if self.seed is None else ["--seed"])
            )
            asked += f" among those of {among[0]}" if among else ""
            raise hw.ConfigError(f"no case matches {asked}; `headwise conformance --list` gives the names")
        names = [each.name for each in chosen]
        if self.until is not None and self.until not in names and self.minutes is None:
            raise hw.ConfigError(f"until must be the whole name of a selected case, got {self.until!r}")
        return chosen[: names.index(self.until) + 1] if self.until in names else chosen

    def arguments(self) -> list[str]:
        """The options of the command that select the same."""
        values = [("-k", each) for each in self.patterns] + [("--exclude", each) for each in self.exclude]
        values += [("--kernel", each) for each in self.kernels]
        numbers = {"--max-size": self.max_size, "--seed": self.seed, "--minutes": self.minutes}
        values += [(option, str(number)) for option, number in numbers.items() if number is not None]
        return [
            *(self.replay.arguments if self.replay else ()),
            *self.source,
            *["--quick"] * self.quick,
            *chain.from_iterable(values),
        ]

    def _matching(self, pool: Iterable[Case]) -> list[Case]:
        return [each for each in pool if any(matches(pattern, each.name) for pattern in self.patterns or [""])]

    def _kept(self, pool: Iterable[Case]) -> list[Case]:
        if self.uncovered is not None:
            pool = chain.from_iterable(_for_function(each, self.uncovered) for each in pool)
        if self.kernels:
            pool = (each for each in pool if each.table and not {*TABLES[each.table].kernels}.isdisjoint(self.kernels))
        small = (each for each in dict.fromkeys(pool) if self.max_size is None or each.size <= self.max_size)
        return [each for each in small if not any(matches(pattern, each.name) for pattern in self.exclude)]


def _for_function(case: Case, uncovered: Sequence[str]) -> Iterator[Case]:
    """A case of attention. If it has options that the function lacks, the same follows without them.

    The conventions have no relevance, and leave open what becomes of NaN.
    """
    if not case.table.startswith("attention") or case.group == "relevance" or "profile.nan" in case.name:
        return
    yield case
    if parts := _row_cases.parts_of(case.name):
        table, row, dtype, check = parts
        row = row | {name: table.plainest[name] for name in uncovered if name in row}
        if "causal" in uncovered:
            row |= {"causal": "no", "window": 0}
        if table.allows(row):
            yield _row_cases.row_case(table, row, dtype, check)


def _found_by(pattern: str) -> list[Case]:
    asked = OPT_IN in pattern.lower()
    return [each for each in _in_order() if matches(pattern, each.name) and (asked or OPT_IN not in each.name)]


@cache
def _in_order() -> list[Case]:
    every = dict.fromkeys([*written().values(), *quick_cases(), *_row_cases.covering()])
    return sorted(every, key=lambda each: GROUPS.index(each.group))
