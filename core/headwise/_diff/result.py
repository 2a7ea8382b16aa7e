"""What a diff found."""

import math
from dataclasses import asdict, dataclass
from typing import Any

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
        fields = {key: "inf" if value == math.inf else value for key, value in asdict(self).items()}
        return fields | {"ok": self.ok}


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` returns. `str()` of it is the verdict.

    Attributes:
        a, b: the sides, such as "torch:bfloat16".
        stages: every stage, by case and pass, in the order in which they ran.
        failures: what a side raised, and results that are far apart with no stage to blame.
        notes: what was not compared, or is to be read with care.
    """

    a: str
    b: str
    stages: tuple[StageDiff, ...]
    failures: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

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
        }

    def save_plot(self, path: PathLike) -> None:
        """Draw both errors against depth, with a panel for each pass, to a .png, .svg or .pdf file."""
        from headwise._diff.plot import save_plot

        save_plot(self, path)

    def __str__(self) -> str:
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

    def __repr__(self) -> str:
        return f"<Diff: {self}>"
