"""The pieces of a transformer around its attention layer."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from headwise import ConfigError, Linear, Module, Parameter
from headwise._internal.passes import accepts_keyword
from headwise.ops import ActivationOp, AddOp, GateOp, Role, Tape, Value, narrow, run_projections

# Networks are built with these, which costs no memory, and then filled from a checkpoint.
BLANK: dict[str, Any] = {"init": "zeros", "device": "reference"}


def blank(*shape: int) -> Parameter:
    """A parameter that waits for its tensor."""
    return Parameter(np.zeros(shape, np.float32))


class Part(Module):
    """A module that starts on the reference device.

    `host_arrays` names the attributes that a checkpoint fills too, but that stay NumPy arrays at their full precision.
    """

    host_arrays: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__(device="reference")


class MLP(Part):
    """`down(f(up(x)))`, or `down(f(gate(x)) * up(x))` if `gated`. An `expert` is only a part of its block's MLP."""

    replayable = True

    def __init__(
        self, width: int, hidden: int, activation: str, *, gated: bool, bias: bool, expert: bool = False
    ) -> None:
        super().__init__()
        self.activation, self._roles = activation, (None, None) if expert else (Role.MLP_UNITS, Role.MLP_OUTPUT)
        self.gate_proj = Linear(width, hidden, bias, **BLANK) if gated else None
        self.up_proj = Linear(width, hidden, bias, **BLANK)
        self.down_proj = Linear(hidden, width, bias, **BLANK)

    def wire(self, tape: Tape, x: Value) -> Value:
        units, output = self._roles
        if self.gate_proj is None:
            up = tape.run("up_proj", self.up_proj, x)  # (N, L, hidden)
            hidden = tape.apply("activation", ActivationOp(self.activation), up, role=units)
        else:
            up, gate = run_projections(tape, x, ("up_proj", self.up_proj, None), ("gate_proj", self.gate_proj, None))
            hidden = tape.apply("activation", GateOp(self.activation), gate, up, role=units)
        return tape.run("down_proj", self.down_proj, hidden, role=output)  # (N, L, width)


class Branch(NamedTuple):
    """A residual branch of a block: a norm, and then a layer whose output is added to the stream.

    Attributes:
        name: "attention" or "mlp". Its norm is the block's attribute and stage `{name}_norm`.
        layer: the block's `attend` or `feed_forward`.
        parallel: whether it reads the stream as the branch before it did, without that one's output.
    """

    name: str
    norm: Module
    layer: Callable[..., Value]
    parallel: bool = False

    def normed(self, tape: Tape, x: Value) -> Value:
        return tape.run(f"{self.name}_norm", self.norm, x)


def add_branches(tape: Tape, x: Value, branches: Sequence[Branch], output_of: Callable[[int, Value], Value]) -> Value:
    """The stream after `branches`. `output_of` gets one's index and what it reads, and may drop early tokens."""
    pending: Value | None = None
    for index, branch in enumerate(branches):
        output = output_of(index, x)
        x, is_last = last_tokens(tape, x, output.shape[1] if output.shape != x.shape else None), branch.name == "mlp"
        if pending is not None:
            pending, x = (
                None,
                tape.apply(
                    "output", AddOp(), tape.apply("branches", AddOp(), output, pending), x, role=Role.BLOCK_OUTPUT
                ),
            )
        elif branches[index + 1 :] and branches[index + 1].parallel:
            pending = output
        else:
            name, role = ("output", Role.BLOCK_OUTPUT) if is_last else (f"{branch.name}_residual", None)
            x = tape.apply(name, AddOp(), x, output, role=role)
    return x


class Block(Part):
    """A pre-norm block: `x + attention(norm(x))`, then `x + mlp(norm(x))`. Its options go to the attention layer.

    If a subclass sets `parallel`, it is `x + attention(norm(x)) + mlp(norm(x))`.
    """

    replayable = True
    parallel: ClassVar[bool] = False

    def __init__(self, attention_norm: Module, attention: Module, mlp_norm: Module, mlp: Module) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def wire(self, tape: Tape, x: Value, *, last: int | None = None, **options: Any) -> Value:
        return wire_branches(tape, x, self.branches(self.parallel), last, **options)

    def branches(self, parallel: bool) -> tuple[Branch, Branch]:
        return Branch("attention", self.attention_norm, self.attend), Branch(
            "mlp", self.mlp_norm, self.feed_forward, parallel
        )

    def attend(self, tape: Tape, x: Value, last: int | None = None, **options: Any) -> Value:
        """Run the attention layer. With `last`, the result has only so many final tokens."""
        layer, role = self.attention, Role.ATTENTION_OUTPUT
        if lacking := [name for name in options if not accepts_keyword(layer, name, unnamed=True)]:
            raise ConfigError(f"{type(layer).__name__} must take {lacking[0]} to be the attention layer of this run")
        if last is not None and accepts_keyword(layer, "last"):
            return tape.run("attention", layer, x, role=role, last=last, **options)
        return last_tokens(tape, tape.run("attention", layer, x, role=role, **options), last)

    def feed_forward(self, tape: Tape, x: Value) -> Value:
        return tape.run("mlp", self.mlp, x, role=Role.MLP_OUTPUT)


def wire_branches(tape: Tape, x: Value, branches: Sequence[Branch], last: int | None = None, **options: Any) -> Value:
    """`last` and `options` are the attention's."""

    def output_of(index: int, stream: Value) -> Value:
        branch, normed = branches[index], branches[index].normed(tape, stream)
        return branch.layer(tape, normed, last, **options) if branch.name == "attention" else branch.layer(tape, normed)

    return add_branches(tape, x, branches, output_of)


class PostNormBlock(Block):
    """`norm(x + attention(x))`, then `norm(x + mlp(x))`."""

    def wire(self, tape: Tape, x: Value, *, last: int | None = None, **options: Any) -> Value:
        mixed = self.attend(tape, x, last, **options)
        x = tape.apply("attention_residual", AddOp(), last_tokens(tape, x, last), mixed)
        x = tape.run("attention_norm", self.attention_norm, x)
        x = tape.apply("mlp_residual", AddOp(), x, self.feed_forward(tape, x))
        return tape.run("output", self.mlp_norm, x, role=Role.BLOCK_OUTPUT)


def run_block(tape: Tape, index: int, block: Module, x: Value, last: int | None, **options: Any) -> Value:
    """With `last`, the result has only so many final tokens. A block that names that keyword can skip the others."""
    shortcut = {"last": last} if last is not None and accepts_keyword(block, "last") else {}
    x = tape.block(f"layers.{index}", index, block, x, **shortcut, **options)
    return x if x.shape[1] == last else last_tokens(tape, x, last)


def last_tokens(tape: Tape, x: Value, count: int | None) -> Value:
    """The last `count` tokens of (N, L, ...), or all of them for None."""
    return x if count is None else narrow(tape, x, 1, x.shape[1] - count, x.shape[1])
