"""Softmax as a module."""

from headwise._checks import has_shape
from headwise._modules.module import Module
from headwise._modules.storage import storable
from headwise._op_type import OpType
from headwise._ops.softmax import SoftmaxOp
from headwise._tape import Tape
from headwise._value import Value


@storable
class Softmax(Module):
    """Softmax over the last axis. A score of -inf is masked, and a row of nothing else gives zeros."""

    op_type = OpType.ACTIVATION

    def wire(self, tape: Tape, x: Value) -> Value:
        has_shape("x", x.shape, "...", "classes")
        return tape.apply("", SoftmaxOp(), x)
