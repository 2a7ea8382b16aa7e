"""Norms over the last axis. They take `seed` and `init` like every module with weights, but always start as 1."""

from headwise._checks import check_bools, finite_number, has_shape, positive_number, whole_number
from headwise._devices import Device
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.module import Module
from headwise._modules.storage import storable
from headwise._op_type import OpType
from headwise._ops.norm import NormOp
from headwise._tape import Tape
from headwise._value import Value


@storable
class RMSNorm(Module):
    """`x / sqrt(mean(x^2) + eps) * (offset + weight)`. `offset=1` suits weights stored as an offset from one."""

    op_type = OpType.NORMALIZATION
    replayable = True

    def __init__(
        self,
        width: int,
        eps: float = 1e-6,
        *,
        offset: float = 0.0,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(device=device, dtype=dtype)
        self.width, self.eps = whole_number("width", width), positive_number("eps", eps)
        self.offset = finite_number("offset", offset)
        self.weight = Initializer(self, seed, init).constant(1 - self.offset, self.width)

    def wire(self, tape: Tape, x: Value) -> Value:
        has_shape("x", x.shape, "...", self.width)
        return tape.apply("", NormOp(self.eps, False, self.offset), x, tape.parameter(self.weight), None)


@storable
class LayerNorm(Module):
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`."""

    op_type = OpType.NORMALIZATION
    replayable = True

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(device=device, dtype=dtype)
        self.width, self.eps = whole_number("width", width), positive_number("eps", eps)
        check_bools(bias=bias)
        start = Initializer(self, seed, init)
        self.weight = start.constant(1.0, self.width)
        self.bias = start.constant(0.0, self.width) if bias else None

    def wire(self, tape: Tape, x: Value) -> Value:
        has_shape("x", x.shape, "...", self.width)
        return tape.apply("", NormOp(self.eps, True), x, tape.parameter(self.weight), tape.parameter(self.bias))
