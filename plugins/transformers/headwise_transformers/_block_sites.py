"""Finds the heads and the MLP of one block, under the names that the native families give them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.ops import Role, Stage
from headwise_transformers._trial import ModuleCall, Seen

_MLP = re.compile(r"(^|\.|_)(mlp|ffn?|feed_?forward|moe|DenseReluDense)($|\.|_)", re.IGNORECASE)
_BARE_MLP = re.compile(r"(^|\.)(fc[12]|linear[12]|(intermediate|output)\.dense)$")  # with no module of its own


class Site(NamedTuple):
    """Where a stage is: a module's output, or else its `argument`.

    Attributes:
        tail: the sizes of its axes after the tokens: (width,), or (heads, width).
        is_overwritten: whether the model goes on to write to that tensor.
    """

    stage: Stage
    module: nn.Module
    argument: int | str | None
    tail: tuple[int, ...]
    is_overwritten: bool


class BlockSites:
    """Args:
        counts: how often each module ran in the trial. Only one that ran once can be a site.

    Attributes:
        projections: for each attention layer, its module, its output projection, and its number of heads.
        unknown_layers: the names of the modules with a weight matrix that lie outside what was found.
    """

    def __init__(
        self, block: ModuleCall, layer: int, source: int, counts: Counter[nn.Module], attended: Sequence[Tensor]
    ) -> None:
        self._block, self._layer, self._source, self._shape = block, layer, source, _output(block).shape
        self._calls = [call for call in block.walk() if counts[call.module] == 1 and call.inputs and call.output]
        self.sites, self.projections = list[Site](), list[tuple[nn.Module, nn.Module, int]]()
        self._known = list[ModuleCall]()
        for index in block.attended:
            self._find_heads(attended[index], [call for call in self._calls if call.attended.start == index + 1])
        if not self.sites:
            self._find_recurrent_heads()
        self._find_mlp()
        self._add("output", Role.BLOCK_OUTPUT, block, block.output)
        known = {inner for call in self._known for inner in (call, *call.walk())}
        self.unknown_layers = [
            call.name
            for call in block.walk()
            if call not in known and any(weight.ndim > 1 for weight in call.module.parameters(recurse=False))
        ]

    def _find_heads(self, result: Tensor, later: Sequence[ModuleCall]) -> None:
        """They are the input of the first module that gets the attention's result, with its heads side by side."""
        if result.ndim not in (3, 4):
            return
        result = result if result.ndim == 4 else result[None]
        merged, heads = result.transpose(1, 2).flatten(), result.shape[1]
        given = {call: call.inputs[0].value for call in later}
        given = {c: x for c, x in given.items() if x.shape[-1] == heads * result.shape[3] and x.numel() == len(merged)}
        leaf, takers = "context", [call for call, x in given.items() if torch.equal(x.flatten(), merged.to(x))]
        if not takers:  # a gate keeps each number's sign
            signs = merged.sign()
            leaf, takers = "gated_context", [c for c, x in given.items() if x.flatten().sign().equal(signs.to(x))]
        if not takers:
            return
        count = sum(site.stage.role is Role.HEADS for site in self.sites)
        name = ["attention", *["cross_attention"] * self._source, f"attention_{count}"][min(count, 1 + self._source)]
        self._add(f"{name}.{leaf}", Role.HEADS, takers[0], takers[0].inputs[0], heads)
        if projection := next((call for call in takers if _is_linear(call.module)), None):
            self._add_output(f"{name}.out_proj", Role.ATTENTION_OUTPUT, projection, name)
            owners = [c for c in self._calls if projection in c.walk() and c.attended.start < projection.attended.start]
            self._known += owners[-1:]
            self.projections.append(((owners or [self._block])[-1].module, projection.module, heads))

    def _find_recurrent_heads(self) -> None:
        """A gated delta rule hands its heads, one after another, to a norm that takes a gate of the same shape."""
        for layer in self._calls:
            for call in layer.children if (heads := getattr(layer.module, "num_v_heads", 0)) else ():
                shapes = {tuple(seen.value.shape) for seen in call.inputs}
                if len(call.inputs) == 2 and shapes == {(self._shape[1] * heads, call.inputs[0].value.shape[-1])}:
                    self._add("attention.context", Role.HEADS, call, call.inputs[0], heads)
                    self._add_output("attention.out_proj", Role.ATTENTION_OUTPUT, layer, "attention")
                    self._known.append(layer)
                    return

    def _find_mlp(self) -> None:
        """Its units are what its last projection takes. A layer of experts has only an output."""

        def named(pattern: re.Pattern[str]) -> list[ModuleCall]:
            return [call for call in self._calls if pattern.search(call.name.removeprefix(self._block.name))]

        def fits(call: ModuleCall) -> bool:
            return _output(call).numel() == self._shape.numel()

        def has_layers(call: ModuleCall) -> bool:
            return hasattr(call.module, "experts") or any(_is_linear(inner.module) for inner in call.walk())

        whole = next((call for call in named(_MLP) if fits(call) and has_layers(call)), None)
        parts = [call for call in self._calls if call in whole.walk()] if whole else named(_BARE_MLP)
        linears = [call for call in parts if _is_linear(call.module) and fits(call)]
        last = next((call for call in linears[::-1] if not any(call in each.walk() for each in linears)), None)
        if last is not None and (whole is None or _gives(whole, _output(last))):
            self._add("mlp.activation", Role.MLP_UNITS, last, last.inputs[0])
            self._add_output("mlp.down_proj", Role.MLP_OUTPUT, last, "mlp")
        elif whole is not None and len(whole.inputs) == 1:
            self._add_output("mlp", Role.MLP_OUTPUT, whole, "mlp")
        else:
            return
        self._known += [whole] if whole else parts

    def _add_output(self, name: str, role: Role, call: ModuleCall, branch: str) -> None:
        """And that of a norm which takes it as it is, since the stream then gets the norm's."""
        self._add(name, role, call, call.output)
        for later in self._calls[self._calls.index(call) + 1 :]:
            x = later.inputs[0].value
            if "Norm" in type(later.module).__name__ and torch.equal(x.flatten(), _output(call).flatten().to(x)):
                self._add(f"{branch}_output_norm", Role.OTHER, later, later.output)
                return

    def _add(self, name: str, role: Role, call: ModuleCall, seen: Seen | None, heads: int = 0) -> None:
        assert seen is not None
        x, axes = seen.value, ["batch", "tokens", *["heads"] * bool(heads), "width"]
        if x.ndim == 3 and x.shape[:2] != self._shape[:2]:  # windows run as a batch
            if x.shape[0] == 1 or x.shape[:2] == self._shape[1::-1]:
                return
            axes[1] = "places"
        elif x.ndim not in (2, 3):
            return
        width = x.shape[-1] if x.ndim == 3 else x.numel() // self._shape[1]
        stage = Stage(f"layers.{self._layer}.{name}", role, self._layer, tuple(axes), self._source)
        tail, argument = (heads, width // heads) if heads else (width,), None if seen is call.output else call.first
        self.sites.append(Site(stage, call.module, argument, tail, seen.is_overwritten))


def _output(call: ModuleCall) -> Tensor:
    assert call.output is not None
    return call.output.value


def _gives(call: ModuleCall, y: Tensor) -> bool:
    """Whether its output is `y`, or the sum of that and a second input, which is the stream."""
    sums = (y.flatten() + seen.value.flatten() for seen in call.inputs[1:] if seen.value.numel() == y.numel())
    return any(torch.equal(_output(call).flatten(), each.flatten()) for each in (y, *sums))


def _is_linear(module: Any) -> bool:
    """Also transformers' Conv1D, a quantised layer, and PEFT's wrapper of any of them."""
    return hasattr(module, "in_features") or hasattr(module, "nf")
