"""The residual branches that blocks declare, each run by itself on a copy of the stream.

Only the tail of a batch is run: its S tokens from the first that differs between clean and corrupt. Those before it are
the same in every run, and take part only as keys and values.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headwise import LayerNorm, Module, RMSNorm
from headwise.backend import Array, Backend
from headwise.ops import (
    AttentionOp,
    GateOp,
    Keep,
    LinearOp,
    MarkOp,
    Observer,
    Op,
    Padding,
    Role,
    Rule,
    Stage,
    Tape,
    TrueGradient,
    Value,
    broadcast,
    concat,
    merge_heads,
    narrow,
    reshape,
    split_heads,
)
from headwise_models._networks.blocks import Branch, add_branches, last_tokens
from headwise_models._networks.network import without_none

GATE = 3  # its place among a layer's operands, after q, k and v
Swaps = Mapping[tuple[int, int], Array]  # from an operand's place and a head, to its tail (N, 1, S, D)


@dataclass(frozen=True)
class Past:
    """What lies before a batch's tail. `normed` is each layer's attention input there, (N, L - S, width).

    A run has `times` copies of the batch, one after another.
    """

    padding: Padding | None
    normed: Mapping[int, Array] = field(default_factory=dict)
    times: int = 1

    def repeated(self, backend: Backend, times: int) -> "Past":
        real = None if self.padding is None else np.tile(self.padding.real, (times, 1))
        return Past(None if real is None else Padding.of(backend, real, *real.shape), self.normed, times)

    def before(self, tape: Tape, layer: int, tail: Value) -> Value:
        if layer not in self.normed:
            return tail
        return concat(tape, 1, Value(tape.backend.xp.concat([self.normed[layer]] * self.times)), tail)


@dataclass(frozen=True)
class Ran:
    """One step of a run.

    Attributes:
        read, normed: its own copy of the stream, before and after its norm.
        inner: the heads side by side or the MLP's units, as the last projection takes them. Experts have none.
        total: what attention's last projection gives, before any norm that follows it.
        output: what is added to the stream.
    """

    read: Value
    normed: Value
    inner: Value | None
    total: Value
    output: Value

    def tail(self, backend: Backend, count: int) -> "Ran":
        """Copies, so that the rest can be let go."""
        return Ran(*(v and Value(backend.copy(v.data[:, -count:, :])) for v in vars(self).values()))


class Probe(Observer):
    """Sees one step. It may change its `inner` value, and swap the operands of single heads.

    Attributes:
        operands: if it `splits`, q, k, v and any output gate, each with an entry for every query head.
        last: how many final tokens the step must give. A layer may make the earlier ones too.
        later: the stages after the output projection, each with its name, its input and its output.
    """

    def __init__(
        self, change: Callable[[Array], Array] | None = None, swaps: Swaps | None = None, splits: bool = False
    ) -> None:
        self._change, self._swaps, self._splits = change, swaps or {}, splits or bool(swaps)
        self.ops, self.operands = list[AttentionOp](), list[Value]()
        self.later = list[tuple[str, Value | None, Value]]()
        self.inner: Value | None = None
        self.total: Value | None = None
        self.weight: Array = None
        self.last = 0

    def rule(self, stage: str, role: Role, op: Op) -> Rule | None:
        return TrueGradient() if isinstance(op, AttentionOp) or self._is_gate(op) else None

    def before(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        given: list[Any] = list(inputs)
        if isinstance(op, AttentionOp):
            self.ops.append(op)
            if self._splits:
                given[:3] = [self._operand(tape, _by_query_head(tape, x, given[0].shape[1])) for x in given[:3]]
        elif self._splits and self._is_gate(op):
            given[0] = merge_heads(tape, self._operand(tape, split_heads(tape, given[0], self.operands[0].shape[1])))
        elif stage.role is Role.ATTENTION_OUTPUT and isinstance(op, LinearOp):
            given[0], self.weight = self._inner(tape, given[0]), given[1].data
        return given

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if self.total is not None:
            self.later.append((stage.name, inputs[0], output))
        elif stage.role is Role.ATTENTION_OUTPUT:
            self.total = last_tokens(tape, output, self.last)
        return self._inner(tape, output) if stage.role is Role.MLP_UNITS else output

    def _is_gate(self, op: Op) -> bool:
        return bool(self.ops) and isinstance(op, GateOp)

    def _inner(self, tape: Tape, value: Value) -> Value:
        tail, before = last_tokens(tape, value, self.last), value.shape[1] - self.last
        self.inner = tail if self._change is None else Value(self._change(tail.data))
        return concat(tape, 1, narrow(tape, value, 1, 0, before), self.inner) if before else self.inner

    def _operand(self, tape: Tape, x: Value) -> Value:
        xp, place = tape.backend.xp, len(self.operands)
        if swapped := {head: tail for (at, head), tail in self._swaps.items() if at == place}:
            heads = [x.data[:, head : head + 1, ...] for head in range(x.shape[1])]
            for head, tail in swapped.items():
                heads[head] = xp.concat([heads[head][:, :, : x.shape[2] - tail.shape[2], :], tail], axis=2)
            x = Value(xp.concat(heads, axis=1))
        self.operands.append(x)
        return x


def _by_query_head(tape: Tape, x: Value, heads: int) -> Value:
    rows, shared, *rest = x.shape
    if shared == heads:
        return x
    spread = broadcast(tape, reshape(tape, x, rows, shared, 1, *rest), rows, shared, heads // shared, *rest)
    return reshape(tape, spread, rows, heads, *rest)


@dataclass(frozen=True)
class Step:
    """An MLP's branch. `size` counts its units, or the heads of an `Attention`."""

    layer: int
    branch: Branch
    size: int = 0

    def run(self, tape: Tape, x: Value, past: Past, probe: Probe | None = None, last: int | None = None) -> Ran:
        """`x` is the tail of the stream. Attention gives an output for the `last` of its tokens alone."""
        tape.observers = [probe := probe or Probe()]
        read = tape.apply(None, MarkOp(), x)  # a signal on this is the reader's alone
        probe.last = last if last and isinstance(self, Attention) else x.shape[1]
        normed, output = self._wire(tape, read, past, probe.last)
        tape.observers = ()
        return Ran(read, normed, probe.inner, probe.total or output, output)

    def _wire(self, tape: Tape, x: Value, past: Past, last: int) -> tuple[Value, Value]:
        normed = self.branch.normed(tape, x)
        return normed, self.branch.layer(tape, normed)


@dataclass(frozen=True)
class Attention(Step):
    """`module` is the layer, `weight` its output projection's, and `after` the norm that follows in some models."""

    module: Module | None = None
    weight: Array = None
    after: RMSNorm | LayerNorm | None = None

    def written(self, backend: Backend, inner: Array, head: int) -> Array:
        """One head's part of `inner`, through its slice of the projection."""
        width = inner.shape[-1] // self.size
        own = slice(head * width, (head + 1) * width)
        return backend.linear(inner[..., own], self.weight[:, own], None)

    def finished(self, backend: Backend, total: Array) -> Array:
        """What the stream gets when the projection gives `total`."""
        return total if self.after is None else Tape(backend, Keep.NOTHING).run("", self.after, Value(total)).data

    def passed_on(self, backend: Backend, total: Array, change: Array, holds_deviation: bool) -> Array:
        """The derivative of `finished` at `total`, along `change`."""
        if (norm := self.after) is None:
            return change
        center, scale = isinstance(norm, LayerNorm), backend.widen(norm.weight.data) + getattr(norm, "offset", 0.0)
        ones = backend.xp.ones_like(scale)
        _, inverse_std = backend.norm(total, ones, None, norm.eps, center)
        # Without its scale, a norm's Jacobian is symmetric, so the reverse kernels carry a change forwards too.
        if holds_deviation:
            return scale * backend.norm_modified_backward(change, ones, inverse_std, center)
        return scale * backend.norm_backward(change, total, ones, inverse_std, center)

    def _wire(self, tape: Tape, x: Value, past: Past, last: int) -> tuple[Value, Value]:
        normed, options = self.branch.normed(tape, x), without_none(padding_mask=past.padding)
        return normed, self.branch.layer(tape, past.before(tape, self.layer, normed), last, **options)


def run_steps(
    tape: Tape, steps: Sequence[Step], x: Value, output_of: Callable[[int, Value], Value], start: int = 0
) -> Value:
    """The stream after the last step, from `x` at step `start`. `output_of` gets a step's index and what it reads."""
    return add_branches(
        tape, x, [step.branch for step in steps[start:]], lambda index, read: output_of(start + index, read)
    )
