"""A value on a tape, and how it gets the name, role and axes of its stage."""

from collections.abc import Sequence
from typing import NamedTuple

from headwise._op import Op
from headwise._stages import Axes, Role, Stage
from headwise.backend import Array

UNKNOWN = Stage()


class Value:
    """An array on a tape. `Value(array)` is a constant, which no signal reaches."""

    __slots__ = ("_slot", "_stage", "data")

    def __init__(self, data: Array, _slot: int | None = None) -> None:
        self.data, self._slot, self._stage = data, _slot, UNKNOWN

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)


class Scope(NamedTuple):
    """The module that is running: its dotted name, the role of its result, and its block."""

    name: str = ""
    role: Role | None = None
    layer: int | None = None
    is_stage: bool = False  # the name is another stage's, so the module's result needs one of its own
    is_applied: bool = False  # it is in an observer's module, whose roles are not the network's

    def inner(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name and name else self.name or name

    def stage(self, name: str | None, op: Op, role: Role | None, inputs: Sequence[Value | None]) -> Stage:
        """That of an op which is about to run, with no axes yet."""
        own, source = self.name, 0
        if name or self.is_stage or not own:
            own = self.inner(name or type(op).__name__.removesuffix("Op").lower())
        for value in inputs:
            if value is not None and value._stage is not UNKNOWN:
                source = value._stage.source
                break
        role = Role.APPLIED if self.is_applied else role or (None if name else self.role)
        return Stage(own, role or UNKNOWN.role, self.layer, (), source)


def described(stage: Stage, op: Op, inputs: Sequence[Value | None], outputs: list[Value], axes: Axes | None) -> Stage:
    """`stage` with the axes and the source that follow from the inputs. The outputs are given it too."""
    source, rank = None, outputs[0].data.ndim
    for value in inputs:
        if value is not None and (known := value._stage) is not UNKNOWN:
            source = known.source if source is None else source
            if axes is None and len(known.axes) == rank:
                axes = op._axes(known.axes)
    stage = Stage(stage.name, stage.role, stage.layer, axes or (), source or 0)
    for output in outputs:
        output._stage = stage
    return stage
