"""The arrays of every stage of one side, in memory and as a trace file."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from headwise._diff.outcome import VERSION, Prediction
from headwise._diff.passes import PASSES, Parts
from headwise._diff.side import BY_PRECISION
from headwise._diff.spill import Spill, SpilledParts
from headwise._errors import FormatError
from headwise._files import PathLike, read_tensors, write_tensors

_FORMAT, _VERSION = "headwise-trace", 1
SUFFIX = ".safetensors"


@dataclass
class Outcome:
    """By pass: why the module does not have it, and what the side raised in it ("" if an earlier pass raised)."""

    skipped: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def skip(self, pass_name: str, reason: str) -> None:
        self.skipped[pass_name] = reason

    def fail(self, pass_name: str, message: str) -> None:
        self.failures[pass_name] = message

    def failure_lines(self, case: str, passes: Collection[str] = PASSES) -> list[str]:
        return [f"{case}, {name} pass: {text}" for name, text in self.failures.items() if text and name in passes]


@dataclass
class Recording(Outcome):
    """One case. `stages` maps (pass, stage) to the stage's arrays by name, in the order in which they ran.

    A `partial` one is a peer's, which has only some of the stages.
    """

    stages: dict[tuple[str, str], Parts] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    prediction: Prediction | None = None
    partial: bool = False
    _spill: Spill = field(default_factory=Spill)

    def hear(self, pass_name: str, stage: str, parts: Parts) -> Parts:
        kept = self.stages.setdefault((pass_name, stage), SpilledParts(self._spill))
        assert isinstance(kept, SpilledParts)
        kept.add(parts)
        return {}


@dataclass
class Trace:
    """Attributes:
    subject: "built-in", "module" or "model".
    command: the `model`, and the `text` or `image`, that the command line was given.
    """

    path: str
    device: str
    dtype: str
    headwise: str
    subject: str
    command: dict[str, str]
    passes: list[str]
    cases: dict[str, Recording]

    @property
    def label(self) -> str:
        return f"{self.path} ({self.device}:{self.dtype})"

    @property
    def failures(self) -> list[str]:
        return [line for case, recording in self.cases.items() for line in recording.failure_lines(case)]

    def save(self) -> None:
        tensors: dict[str, NDArray[Any]] = {}
        cases = {}
        for case, recording in self.cases.items():
            order = [[*key, list(parts)] for key, parts in recording.stages.items()]
            cases[case] = {key: getattr(recording, key) for key in ("facts", "skipped", "failures")} | {"stages": order}
            for key, parts in recording.stages.items():
                tensors |= {"/".join((case, *key, name)): part for name, part in parts.items()}
            if (found := recording.prediction) is not None:
                entry = {key: getattr(found, key) for key in ("names", "tokens", "noun", "independent")}
                explained = [[position, target] for position, (target, _) in found.relevance.items()]
                cases[case]["outcome"] = {"format_version": VERSION, **entry, "explained": explained}
                tensors[f"{case}/outcome/logits"] = found.logits
                tensors |= {f"{case}/outcome/relevance/{at}": values for at, (_, values) in found.relevance.items()}
        metadata = {key: getattr(self, key) for key in ("device", "dtype", "headwise", "subject")}
        metadata |= {"command": json.dumps(self.command), "passes": json.dumps(self.passes), "cases": json.dumps(cases)}
        write_tensors(self.path, _FORMAT, _VERSION, tensors, metadata)

    @staticmethod
    def load(path: PathLike) -> "Trace":
        tensors, metadata = read_tensors(path, _FORMAT, _VERSION)
        try:
            cases = {}
            for case, entry in json.loads(metadata["cases"]).items():
                stages: dict[tuple[str, str], Parts] = {
                    (pass_name, stage): {name: tensors["/".join((case, pass_name, stage, name))] for name in names}
                    for pass_name, stage, names in entry["stages"]
                }
                cases[case] = Recording(_texts(entry["skipped"]), _texts(entry["failures"]), stages, {**entry["facts"]})
                if "outcome" in entry:
                    cases[case].prediction = _prediction(entry["outcome"], tensors, f"{case}/outcome")
            device, dtype, version, subject = (metadata[key] for key in ("device", "dtype", "headwise", "subject"))
            command, passes = _texts(json.loads(metadata["command"])), list(json.loads(metadata["passes"]))
            if dtype not in BY_PRECISION or "forward" not in passes or not set(passes) <= set(PASSES):
                raise ValueError(f"dtype {dtype!r} with passes {passes}")
            if not cases or not all(recording.stages or recording.failures for recording in cases.values()):
                raise ValueError("it has no stages")
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is a damaged trace: {type(error).__name__}: {error}") from error
        return Trace(str(path), device, dtype, version, subject, command, passes, cases)


def _prediction(entry: dict[str, Any], tensors: dict[str, NDArray[Any]], prefix: str) -> Prediction:
    if entry["format_version"] != VERSION:
        raise ValueError(f"its outcome has version {entry['format_version']!r}; upgrade headwise if that is newer")
    logits, (names, tokens) = tensors[f"{prefix}/logits"], (list(map(str, entry[key])) for key in ("names", "tokens"))
    if logits.ndim != 2 or not logits.size or len(names) != len(logits) or len(tokens) not in (0, len(logits)):
        raise ValueError(f"its logits have shape {logits.shape}, for {len(names)} positions")
    relevance = {int(at): (int(target), tensors[f"{prefix}/relevance/{at}"]) for at, target in entry["explained"]}
    return Prediction(logits, names, tokens, str(entry["noun"]), bool(entry["independent"]), relevance)


def _texts(mapping: dict[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in mapping.items()}
