"""The pieces of a transformer around its attention layer."""

from typing import Any

from headwise import Linear, Module
from headwise._ops.elementwise import ActivationOp, AddOp, GateOp
from headwise._ops.layout import last_tokens
from headwise._tape import Tape, Value

# Networks are built with these, which costs no memory, and then filled from a checkpoint.
BLANK: dict[str, Any] = {"init": "zeros", "device": "reference"}


class Part(Module):
    """A module that starts on the reference device."""

    def __init__(self) -> None:
        super().__init__(device="reference")


class MLP(Part):
    """`down(f(up(x)))`, or `down(f(gate(x)) * up(x))` if `gated`."""

    def __init__(self, width: int, hidden: int, activation: str, *, gated: bool, bias: bool) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = Linear(width, hidden, bias, **BLANK) if gated else None
        self.up_proj = Linear(width, hidden, bias, **BLANK)
        self.down_proj = Linear(hidden, width, bias, **BLANK)

    def _wire(self, tape: Tape, x: Value) -> Value:
        up = tape.run("up_proj", self.up_proj, x)
        if self.gate_proj is None:
            hidden = tape.apply("activation", ActivationOp(self.activation), up)
        else:
            hidden = tape.apply("activation", GateOp(self.activation), tape.run("gate_proj", self.gate_proj, x), up)
        return tape.run("down_proj", self.down_proj, hidden)


class Block(Part):
    """A pre-norm block: `x + attention(norm(x))`, then `x + mlp(norm(x))`."""

    def __init__(self, attention_norm: Module, attention: Module, mlp_norm: Module, mlp: Module) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def _wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        """`options` go to the attention layer."""
        mixed = tape.run("attention", self.attention, tape.run("attention_norm", self.attention_norm, x), **options)
        x = tape.apply("attention_residual", AddOp(), last_tokens(tape, x, options.get("last")), mixed)
        return tape.apply("output", AddOp(), x, tape.run("mlp", self.mlp, tape.run("mlp_norm", self.mlp_norm, x)))
