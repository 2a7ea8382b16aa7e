"""Takes a decoder apart into the residual branches of its blocks."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from headwise import ConfigError, LayerNorm, RMSNorm
from headwise.ops import AddOp, Keep, Op, Tape, Value
from headwise_models._circuits.steps import Attention, Past, Probe, Step
from headwise_models._networks.blocks import Block, Branch, wire_branches
from headwise_models._networks.decoder import Decoder


def unfit(reason: str) -> ConfigError:
    return ConfigError(
        f"circuits need a causal language model with softmax attention in every layer, and {reason}. What works on it: "
        "explain gives each head's relevance, and run reads, ablates and patches any of its stages()"
    )


def steps_of(network: Decoder) -> list[Step]:
    """Each block's attention and its MLP, in turn."""
    backend, width = network.backend, network.embedding.stored.shape[1]
    x = Value(backend.zeros((1, 2, width), backend.dtype(network.dtype)))  # to learn the sizes
    return [step for layer, block in enumerate(network.layers) for step in _steps(layer, block, x)]


def _steps(layer: int, block: object, x: Value) -> tuple[Attention, Step]:
    if not isinstance(block, Block):
        raise unfit(f"layer {layer} is a {type(block).__name__}, which is not built on the kit's Block")
    (attention, mlp), tape, probe = _branches(layer, block, x), Tape(block.backend, Keep.NOTHING), Probe()
    ran, units = (
        Attention(layer, attention).run(tape, x, Past(None), probe),
        Step(layer, mlp).run(tape, x, Past(None)).inner,
    )
    if len(probe.ops) != 1:
        raise unfit(f"layer {layer} mixes its tokens with a {type(block.attention).__name__}")
    norm, result = None, ran.total
    if len(probe.later) == 1 and probe.later[0][1] is ran.total:
        norm, result = dict(block.named_modules()).get(probe.later[0][0]), probe.later[0][2]
    if (
        probe.weight is None
        or result.data is not ran.output.data
        or not (isinstance(norm, RMSNorm | LayerNorm) or not probe.later)
    ):
        raise unfit(f"the heads of layer {layer} do not reach the stream through one projection and at most a norm")
    assert norm is None or isinstance(norm, RMSNorm | LayerNorm)
    heads = Attention(layer, attention, probe.ops[0].call.q.shape[1], block.attention, probe.weight, norm)
    return heads, Step(layer, mlp, 0 if units is None else units.shape[-1])


def _branches(layer: int, block: Block, x: Value) -> tuple[Branch, Branch]:
    """A block with a `wire` of its own must state the same sums there, in turn or in parallel."""
    if type(block).wire is Block.wire:
        return block.branches(block.parallel)
    for branches in map(block.branches, (False, True)):
        if _Formula.of(block, x, block.wire) == _Formula.of(block, x, partial(wire_branches, branches=branches)):
            return branches
    raise unfit(f"layer {layer} does more than add the outputs of its attention and its MLP to the stream")


class _Formula(Tape):
    """Writes down a block's result as a sum of nested calls, without running any."""

    terms: dict[Value, Counter[Hashable]]

    @classmethod
    def of(cls, block: Block, x: Value, wire: Callable[[Tape, Value], Value]) -> Counter[Hashable]:
        tape = cls(block.backend, Keep.NOTHING)
        tape.terms = {x: Counter(["x"])}
        return tape.terms.get(wire(tape, x), Counter())

    def run(self, name: str, module: Any, *values: Any, role: object = None, **options: Any) -> Value:
        return self._called((module, *sorted(key for key, value in options.items() if value is not None)), values)

    def apply(self, name: str | None, op: Op, *values: Value | None, **_: Any) -> Value:
        result = self._called(op, values)
        if type(op) is AddOp and all(value in self.terms for value in values):
            self.terms[result] = sum((self.terms[value] for value in values if value), Counter())
        return result

    def _called(self, function: Hashable, values: Any) -> Value:
        result, operands = (
            Value(values[0].data),
            tuple(frozenset(self.terms.get(x, Counter([x])).items()) for x in values),
        )
        self.terms[result] = Counter([(function, operands)])
        return result
