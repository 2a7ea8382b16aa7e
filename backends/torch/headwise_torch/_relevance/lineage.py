"""How a value was computed from the inputs, as far as the rules need to know."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

next_index = itertools.count().__next__


class Nonlinearity(IntEnum):
    NONE = 0
    CLAMP = 1
    ACTIVATION = 2


@dataclass(slots=True, eq=False, repr=False)
class Lineage:
    """Each float tensor that depends on an input has one, held or not.

    Attributes:
        parents: those of the operands.
        held: no relevance passes through the value.
        mixes: it is the result of a matmul, a convolution or attention.
        copy_of: the value that it is a rearranged, rescaled or shifted copy of.
        root: the index of the value `a` of which it is an elementwise function or a statistic.
        depth: the number of nonlinear steps since `a`.
        shifted: a constant has been added since `a`.
        nonlinearity: the last one that it went through, if it has only been copied since.
        detached_from: the live value that it is the `detach()` of.
        index: it grows with each new lineage.
    """

    parents: Sequence[Lineage] = ()
    held: bool = False
    mixes: bool = False
    copy_of: Lineage | None = None
    root: int = -1
    depth: int = 0
    shifted: bool = False
    nonlinearity: Nonlinearity = Nonlinearity.NONE
    detached_from: Lineage | None = None
    index: int = -1

    def __post_init__(self) -> None:
        self.index = next_index()
        if self.root < 0:
            self.root = self.index


def rearranged(source: Lineage) -> Lineage:
    """A view, a slice or a gather. It starts a new `a`, since the two halves of one matrix may be gate and up."""
    return Lineage((source,), source.held, copy_of=source, nonlinearity=source.nonlinearity)


def converted(source: Lineage) -> Lineage:
    """The same values in another dtype or place, or with their signs turned."""
    return Lineage(
        (source,), source.held, False, source, source.root, source.depth, source.shifted, source.nonlinearity
    )


def reduced(source: Lineage) -> Lineage:
    return Lineage((source,), source.held, False, None, source.root, source.depth, source.shifted)


def elementwise(
    parents: Sequence[Lineage],
    nonlinearity: Nonlinearity = Nonlinearity.NONE,
    *,
    shifted: bool = False,
    held: bool = False,
) -> Lineage:
    """The result of an elementwise operation. Among live and held operands, the held ones count as constants."""
    first, *others = parents if len(parents) == 1 else [each for each in parents if not each.held] or parents
    held, depth, shifted, last = held or first.held, first.depth, shifted or first.shifted, first.nonlinearity
    for other in others:
        if other.root != first.root:
            return Lineage(parents, held, nonlinearity=nonlinearity)
        depth, shifted, last = max(depth, other.depth), shifted or other.shifted, max(last, other.nonlinearity)
    copy_of = None if others or nonlinearity else first
    return Lineage(parents, held, False, copy_of, first.root, depth + bool(nonlinearity), shifted, nonlinearity or last)


def is_branch_of(branch: Lineage, skip: Lineage) -> bool:
    """Whether a layer lies between the two. None does in `q * cos + rotate_half(q) * sin`, or in `x + c * x ** 3`."""
    while skip.copy_of is not None:
        skip = skip.copy_of
    todo, seen = [(branch, False)], set()
    while todo:
        state = lineage, mixed = todo.pop()
        if lineage is skip and mixed:
            return True
        if lineage.index > skip.index and state not in seen:
            seen.add(state)
            todo.extend((parent, mixed or lineage.mixes) for parent in lineage.parents)
    return False
