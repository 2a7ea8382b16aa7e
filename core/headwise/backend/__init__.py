"""The contract between headwise and a backend. See docs/guides/writing-a-backend.md."""

from headwise.backend._base import Backend
from headwise.backend._coverage import covered_options
from headwise.backend._delta_kernels import DeltaRuleCall, DeltaRuleSignals
from headwise.backend._dropout import Dropout
from headwise.backend._narrow import NarrowWeight
from headwise.backend._reference import ReferenceBackend
from headwise.backend._step import Instruction, KernelByKernel, Past, RecordedStep, StepRunner
from headwise.backend._tiled import TiledBackend
from headwise.backend._types import Array, AttentionCall, AttentionSignals, Visibility

__all__ = [
    "Array",
    "AttentionCall",
    "AttentionSignals",
    "Backend",
    "DeltaRuleCall",
    "DeltaRuleSignals",
    "Dropout",
    "Instruction",
    "KernelByKernel",
    "NarrowWeight",
    "Past",
    "RecordedStep",
    "ReferenceBackend",
    "StepRunner",
    "TiledBackend",
    "Visibility",
    "covered_options",
]
