"""What a diff found."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from headwise._diff.outcome import VERSION, DiffOutcome, PositionDiff, as_json
from headwise._errors import FormatError
from headwise._files import PathLike


@dataclass(frozen=True)
class StageDiff:
    """One stage in one pass. An error is infinite where the sides differ in shape, or in where NaN and infinity are.

    Attributes:
        case: the name of a built-in case, or "module" or "model".
        pass_name: "forward", "backward", "relevance", "relevance_gradient", "inference" or "decode".
        stage: such as "layers.3.attention.rope_q". "(output)" and "(input)" are the ends of a pass.
        part: which of the stage's arrays has the largest `error`, such as "output", "k" or "weight.grad".
        propagated: the error when each side runs on its own values: the effect. None if a side raised before it.
        isolated: the error when both get the same inputs: the cause. None between two traces whose subject is absent.
    """

    case: str
    pass_name: str
    stage: str
    part: str
    propagated: float | None
    isolated: float | None
    tolerance: float

    @property
    def error(self) -> float:
        """The error that is judged: the isolated one, where there is one."""
        return (self.propagated or 0.0) if self.isolated is None else self.isolated

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def _as_json(self) -> dict[str, Any]:
        return as_json(self) | {"ok": self.ok}


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` returns. `str()` of it is the verdict.

    Attributes:
        a, b: the sides, such as "torch:bfloat16".
        stages: every stage, by case and pass, in the order in which they ran.
        failures: what a side raised, and results that are far apart with no stage to blame.
        notes: what was not compared, or is to be read with care.
        outcome: for a model, what the two sides predict. It has no part in `ok`.
    """

    a: str
    b: str
    stages: tuple[StageDiff, ...]
    failures: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    outcome: DiffOutcome | None = None

    @property
    def culprit(self) -> StageDiff | None:
        """The first stage that is out of tolerance."""
        return next((stage for stage in self.stages if not stage.ok), None)

    @property
    def ok(self) -> bool:
        """Whether every stage is within tolerance, and there are no failures."""
        return self.culprit is None and not self.failures

    def to_dict(self) -> dict[str, Any]:
        """What `headwise diff --json` prints. JSON has no infinity, so an infinite error is the text "inf"."""
        return {
            "format_version": 1,
            "a": self.a,
            "b": self.b,
            "ok": self.ok,
            "culprit": None if self.culprit is None else self.culprit._as_json(),
            "failures": list(self.failures),
            "notes": list(self.notes),
            "stages": [stage._as_json() for stage in self.stages],
            **({} if self.outcome is None else {"outcome": self.outcome._as_json()}),
        }

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Diff":
        """The inverse of `to_dict`."""
        try:
            found = saved.get("outcome")
            if saved["format_version"] != 1 or (found is not None and found["format_version"] != VERSION):
                raise FormatError("this diff has a format version that is unknown here; upgrade headwise")
            stages = tuple(StageDiff(**_fields(StageDiff, stage)) for stage in saved["stages"])
            if found is not None:
                positions = tuple(PositionDiff(**_fields(PositionDiff, each)) for each in found["positions"])
                found = DiffOutcome(found["noun"], positions, dict(found["costs"]))
            return Diff(saved["a"], saved["b"], stages, tuple(saved["failures"]), tuple(saved["notes"]), found)
        except FormatError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"this is not the JSON of a diff: {type(error).__name__}: {error}") from error

    def save_plot(self, path: PathLike) -> None:
        """Draw both errors against depth, with a panel for each pass, to a .png, .svg or .pdf file."""
        from headwise._diff.plot import save_plot

        save_plot(self, path)

    def __str__(self) -> str:
        if self.outcome is None:
            return self._verdict()
        if self.ok and not self.outcome.same:
            within = f"{self.a} and {self.b} are within tolerance at all {len(self.stages)} stages"
            return f"{within}, but the outcome differs: {self.outcome}"
        return f"{self._verdict()}; {self.outcome}"

    def __repr__(self) -> str:
        return f"<Diff: {self}>"

    def _verdict(self) -> str:
        sides, culprit = f"{self.a} and {self.b}", self.culprit
        if culprit is None and self.failures:
            return f"{sides} do not agree: {self.failures[0]}"
        if culprit is None:
            return f"{sides} agree: all {len(self.stages)} stages are within tolerance"
        case = "" if culprit.case in ("module", "model") else f" of the case {culprit.case}"
        return (
            f"{sides} part at {culprit.stage} ({culprit.part}), in the {culprit.pass_name} pass{case}: "
            f"{'propagated' if culprit.isolated is None else 'isolated'} error {culprit.error:.1e}, "
            f"tolerance {culprit.tolerance:.1e}"
        )


def _fields(kind: type[Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {each.name for each in fields(kind) if each.type in (float, float | None)}
    values = {each.name: saved[each.name] for each in fields(kind)}
    return values | {name: float(values[name]) for name in numbers if values[name] is not None}
