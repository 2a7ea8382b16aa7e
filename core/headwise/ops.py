"""What a layer, an op or a rule is written with. See docs/guides/writing-a-layer.md."""

from headwise._modules.initializer import Initializer
from headwise._modules.linear import run_projections
from headwise._modules.padding import Padding, attention_over
from headwise._op import Op, Pass, Rule, Signals, Walk
from headwise._ops.attention import AttentionOp
from headwise._ops.elementwise import ActivationOp, AddOp, GateOp, MultiplyOp
from headwise._ops.gather import take
from headwise._ops.layout import (
    LayoutOp,
    broadcast,
    concat,
    keep_where,
    merge_heads,
    narrow,
    permute,
    reshape,
    split_heads,
)
from headwise._ops.linear import LinearOp
from headwise._ops.mean import MeanOp
from headwise._ops.norm import NormOp
from headwise._ops.softmax import SoftmaxOp
from headwise._rules import Gamma, TrueGradient
from headwise._stages import Role, Stage
from headwise._tape import Keep, MarkOp, Observer, Tape
from headwise._value import Value

__all__ = [
    "ActivationOp",
    "AddOp",
    "AttentionOp",
    "Gamma",
    "GateOp",
    "Initializer",
    "Keep",
    "LayoutOp",
    "LinearOp",
    "MarkOp",
    "MeanOp",
    "MultiplyOp",
    "NormOp",
    "Observer",
    "Op",
    "Padding",
    "Pass",
    "Role",
    "Rule",
    "Signals",
    "SoftmaxOp",
    "Stage",
    "Tape",
    "TrueGradient",
    "Value",
    "Walk",
    "attention_over",
    "broadcast",
    "concat",
    "keep_where",
    "merge_heads",
    "narrow",
    "permute",
    "reshape",
    "run_projections",
    "split_heads",
    "take",
]
