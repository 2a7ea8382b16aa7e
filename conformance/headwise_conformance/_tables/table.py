"""A kernel's table of dimensions, and how a row of it is spelled in a case's name."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Any, TypeAlias

from headwise_conformance._case import ALL
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.profiles import SIGNALS
from headwise_conformance._trial import Side, Trial

Value: TypeAlias = int | float | str
Values: TypeAlias = dict[str, Any]

_PLAIN = "plain"


class Table(ABC):
    """Attributes:
    name: the kernel's.
    kernels: the methods of a backend that its rows call.
    family: "kernel" where the backend's methods are called directly, and "layer" where a module calls them.
    dtypes: those that its rows run in.
    limit: the cost past which two values do not meet in the fixed set.
    draws_calls: whether the fixed set has sequences of calls for every cheap value, or for `typical` alone.
    dimensions: the values of each. The first is the plainest, and later ones shrink towards it.
    extras: dimensions that only `required` rows and a model's calls set.
    profiles: the hard values that `draw` gives in place of the usual ones, as the dimension `profile` says. Each
        comes on every fast path, and with every cheap value. "nan" and "last_token" need nothing of `draw`.
    sizes: the dimensions that may be any whole number.
    reals: those that may be any real number.
    options: those that change no shape. A backend may bake one into a compiled kernel, or branch on it.
    flexible: those that are moved to make a pair of other values valid or affordable.
    typical: a small model's call in each phase, as it is spelled. `--quick` is built on these shapes.
    edges: rows that are run although some value in them has no effect, as a window longer than the sequence.
    of_models: real models' calls, as they are spelled, in which all that a fast path may look at comes together.
    depth: how many calls a deep model makes before it reverses the first.
    fast_paths: sizes for which backends write special code. Each meets every value of every option.
    corners: sizes that are large in two dimensions at once, as a real model's are. Each comes plain, and with each
        option alone, whatever it costs.
    large: rows, as they are spelled, whose arrays are large enough for a backend to cache or to reuse.
    has_gradients: whether its rows have reverse passes.
    has_plain_rule: whether the kernels of relevance in gradient form give true gradients.
    wide_signals: whether gradients come in float32 or better.
    """

    name: str
    kernels: Sequence[str] = ()
    family = "kernel"
    dtypes: Sequence[str] = ALL
    limit = 100.0
    draws_calls = True
    dimensions: Mapping[str, Sequence[Value]]
    extras: Mapping[str, Sequence[Value]] = {}
    profiles: Sequence[str]
    sizes: Sequence[str]
    reals: Sequence[str] = ()
    options: Sequence[str] = ()
    flexible: Sequence[str] = ()
    typical: Sequence[str]
    edges: Sequence[str] = ()
    of_models: Sequence[str] = ()
    depth = 130
    fast_paths: Sequence[Values] = ()
    corners: Sequence[Values] = ()
    large: Sequence[str] = ()
    has_gradients = True
    has_plain_rule = False
    wide_signals = False

    @abstractmethod
    def cost(self, row: Values) -> float:
        """About how many milliseconds all passes take on the reference and a NumPy backend."""

    @abstractmethod
    def draw(self, row: Values, trial: Trial) -> Hosts:
        """Every array of the call, masks and tables of angles included."""

    @abstractmethod
    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        """The forward pass, with reverse passes to follow."""

    def infer(self, row: Values, side: Side, a: Arrays) -> Arrays:
        """The outputs as inference gets them, if that can differ."""
        return self.start(row, side, a).outputs if self.is_step(row) else {}

    def inspect(self, row: Values, side: Side, a: Arrays) -> Arrays:
        """What else a backend can be asked about the call."""
        return {}

    def is_step(self, row: Values) -> bool:
        """Whether a one-token step of a generation could make this call."""
        return bool(row["tokens"] == 1)

    def is_valid(self, row: Values) -> bool:
        """Whether the values make a call."""
        return True

    def allows(self, row: Values) -> bool:
        """Whether the row is worth drawing: it is valid, and each value has an effect."""
        return self.is_valid(row)

    def singles(self) -> Iterator[Values]:
        """The values that must come up."""
        return ({name: value} for name, values in self.dimensions.items() for value in values)

    def pairs(self) -> Iterator[Values]:
        """The pairs of values that are to meet."""
        for a, b in combinations(self.dimensions, 2):
            for values in product(self.dimensions[a], self.dimensions[b]):
                yield dict(zip((a, b), values, strict=True))

    def on_fast_paths(self) -> Iterator[Values]:
        for path, name in product(self.fast_paths, self.options):
            yield from (path | {name: value} for value in self.dimensions[name])

    def in_corners(self) -> Iterator[Values]:
        """An option's other values take turns among the corners."""
        for turn, corner in enumerate(self.corners):
            yield corner
            for name in (name for name in self.options if name not in corner):
                others = self.dimensions[name][1:]
                yield corner | {name: others[turn % len(others)]}

    def required(self) -> Iterable[Values]:
        """Sets of more than two values that must meet, whatever they cost."""
        return ()

    def rules(self, row: Values, dtype: str) -> Sequence[str]:
        """The values of `LRPConfig.attention` under which the gradient form makes calls of its own."""
        return ("cplrp",)

    def wide(self, row: Values) -> Sequence[str]:
        """The arrays and outputs that are float32 when the rest has 16 bits."""
        return ()

    def min_tolerance(self, row: Values, hosts: Hosts, dtype: str) -> float:
        """What float32 itself loses on these inputs, where that is more than usual."""
        return 0.0

    def rounding(self, row: Values, hosts: Hosts, signals: Hosts, pass_name: str, dtype: str) -> Hosts:
        """For results whose terms cancel, how far rounding may move each element in a right kernel."""
        return {}

    def size(self, row: Values) -> int:
        return int(max(row[name] for name in self.sizes if isinstance(row[name], int)))

    @property
    def subject(self) -> str:
        return f"{self.family}.{self.name}"

    @cached_property
    def known(self) -> Mapping[str, Sequence[Value]]:
        return {**self.dimensions, **self.extras, "profile": ("usual", *self.profiles), "signal": tuple(SIGNALS)}

    @cached_property
    def plainest(self) -> Values:
        return {name: values[0] for name, values in self.known.items()}

    def spell(self, row: Values) -> str:
        """As `keys.4097+width.128`. Plainest values are left out."""
        parts = [f"{name}.{row[name]}" for name, plain in self.plainest.items() if row[name] != plain]
        return "+".join(parts) or _PLAIN

    def row(self, text: str) -> Values:
        """`read`, for a text that must spell a row."""
        if (row := self.read(text)) is None:
            raise ValueError(f"{text!r} is no row of the table {self.name!r}")
        return row

    def read(self, text: str) -> Values | None:
        """The row that `spell` gave this text, in any order; or None if there is none."""
        row = dict(self.plainest)
        for name, _, word in (part.partition(".") for part in text.split("+") if text != _PLAIN):
            listed = {str(value): value for value in self.known.get(name, ())}
            if word in listed:
                row[name] = listed[word]
            elif name in self.sizes and re.fullmatch("[1-9][0-9]{0,8}", word):
                row[name] = int(word)
            elif (
                name in self.reals and re.fullmatch(r"-?\d+(\.\d+)?(e-\d+)?", word) and 0 < abs(float(word)) < math.inf
            ):
                row[name] = float(word)
            else:
                return None
        return row if self.is_valid(row) else None
