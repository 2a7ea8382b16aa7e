"""The linear layer."""

from collections.abc import Sequence

from headwise._checks import check_bools, has_shape, whole_number
from headwise._devices import Device
from headwise._lrp import RULES
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.module import Module
from headwise._modules.storage import storable
from headwise._op_type import OpType
from headwise._ops.layout import split_heads
from headwise._ops.linear import FusedLinearOp, LinearOp
from headwise._stages import Role
from headwise._tape import Tape
from headwise._value import Value


@storable
class Linear(Module):
    """`x W^T + b`, from (..., in_features) to (..., out_features). `weight` is (out_features, in_features)."""

    op_type = OpType.LINEAR
    replayable = True
    _rules = RULES

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(device=device, dtype=dtype)
        self.in_features = whole_number("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        check_bools(bias=bias)
        start = Initializer(self, seed, init)
        self.weight = start.weight(self.out_features, self.in_features)
        self.bias = start.constant(0.0, self.out_features) if bias else None

    def wire(self, tape: Tape, x: Value) -> Value:
        has_shape("x", x.shape, "...", self.in_features)
        return tape.apply("", LinearOp(), x, tape.parameter(self.weight, narrow=True), tape.parameter(self.bias))


def project_head(tape: Tape, pieces: Sequence[Linear], x: Value, head: int, heads: int) -> Value:
    """One of the `heads` that the layers `pieces` make between them, (N, 1, L, D), from its own weights alone."""
    piece, index = divmod(head, heads // len(pieces))
    linear, width = pieces[piece], pieces[piece].out_features * len(pieces) // heads
    rows = slice(index * width, (index + 1) * width)
    weight, bias = (
        None if p is None else Value(p.stored_for(tape.backend)[rows, ...]) for p in (linear.weight, linear.bias)
    )
    return split_heads(tape, tape.apply(None, LinearOp(), x, weight, bias), 1)


def run_projections(tape: Tape, x: Value, *layers: tuple[str, Module, Role | None]) -> list[Value]:
    """`tape.run` on x for each name, layer and role. Where nothing could tell, linear layers run as one kernel."""
    weights, biases = [], []
    if tape.recording and not tape.keeps_everything and not any(each.sees_projections for each in tape.observers):
        for _, layer, _ in layers:
            if type(layer) is Linear and "wire" not in vars(layer) and layer.in_features == x.data.shape[-1]:
                weights.append(layer.weight.stored_for(tape.backend))
                biases.append(layer.bias and layer.bias.data)
    if len(weights) == len(layers):
        return tape.apply_many(None, FusedLinearOp(weights, biases), x)
    return [tape.run(name, layer, x, role=role) for name, layer, role in layers]
