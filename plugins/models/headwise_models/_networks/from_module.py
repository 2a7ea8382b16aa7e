"""The network of a model that is made of a user's module."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from headwise import (
    Cache,
    ConfigError,
    LayerNorm,
    Linear,
    Module,
    ModuleList,
    RMSNorm,
    Sequential,
    ShapeError,
    inference,
)
from headwise.backend import Array
from headwise.ops import Keep, MarkOp, Observer, Op, Role, Stage, Tape, Value
from headwise_models._networks.network import Network, without_none


class ModuleNetwork(Network):
    """It is never given pads, and its output is the logits. `trial` is an input (1, L, width).

    A module that runs blocks of its own, by `tape.block`, keeps them. Otherwise the parts of a `Sequential` are the
    layers, but for its `end`: what pools the tokens, and the norms and linear layers that come last.
    """

    def __init__(self, module: Module, trial: Array) -> None:
        Module.__init__(self, device=module.backend, dtype=module.dtype)
        (tape := _TrialTape(module)).run("", module, Value(trial))
        self.module, self._can_cache = module if tape.blocks else None, False
        is_chain = isinstance(module, Sequential) and type(module).wire is Sequential.wire
        parts: list[Module] = [] if tape.blocks else list(module) if is_chain else [module]  # type: ignore[call-overload]
        self._blocks, x = list[Module](), Value(trial)
        for part in parts:
            if (x := (own := _TrialTape(part)).run("", part, x)).shape[:-1] != tuple(trial.shape[:-1]):
                break
            self._blocks.append(part if "output" in own.names else _WithOutput(part))
        while self._blocks and type(parts[len(self._blocks) - 1]) in (Linear, LayerNorm, RMSNorm):
            self._blocks.pop()
        self.layers = ModuleList(tape.blocks or parts[: len(self._blocks)], device=self.backend, dtype=self.dtype)
        self.end = ModuleList(parts[len(self._blocks) :], device=self.backend, dtype=self.dtype)
        with suppress(ConfigError), inference():  # it refuses a part that would not see the earlier tokens
            if parts:
                (chain := Sequential(*parts, device=self.backend, dtype=self.dtype))(trial, cache=chain.new_cache())
                self._can_cache = True

    def new_caches(self) -> list[Cache] | None:
        if not self._can_cache:
            return None
        return [Sequential(*self.layers, *self.end, device=self.backend, dtype=self.dtype).new_cache()]

    def wire(self, tape: Tape, x: Value, *, caches: Sequence[Any] | None = None, **_: Any) -> Value:
        if self.module is not None:
            return tape.run("", self.module, x)
        for index, block in enumerate(self._blocks):
            own = without_none(cache=caches[0].caches.get(str(index)) if caches else None)
            x = tape.block(f"layers.{index}", index, block, x, **own)
        for index, part in enumerate(self.end):
            x = tape.run(f"end.{index}", part, x)
        return x


class _WithOutput(Module):
    """Gives a layer's result the name that a block's has."""

    def __init__(self, layer: Module) -> None:
        super().__init__(device=layer.backend, dtype=layer.dtype)
        self.layer = layer

    def wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        return tape.apply("output", MarkOp(), tape.run("", self.layer, x, **options), role=Role.BLOCK_OUTPUT)


class _TrialTape(Tape, Observer):
    """Notes the blocks that a module runs, and the names of its stages."""

    def __init__(self, module: Module) -> None:
        super().__init__(module.backend, Keep.NOTHING, [self])
        self.blocks, self.names = list[Module](), set[str]()

    def block(self, name: str, index: int, module: Any, x: Value, **options: Any) -> Value:
        self.blocks.append(module)
        return super().block(name, index, module, x, **options)

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        self.names.add(stage.name)
        return output


def is_causal(module: Module, trial: Array) -> bool:
    """Whether each token's output is the same without the tokens after it."""
    backend, tape = module.backend, Tape(module.backend, Keep.NOTHING)
    try:
        outputs = [tape.run("", module, Value(x)).data for x in (trial, trial[:, :-1, :])]
    except ShapeError:  # it takes only some lengths
        return False
    whole, early = (backend.to_numpy(backend.widen(x)) for x in outputs)
    rounding = float(backend.xp.finfo(trial.dtype).eps) ** 0.5
    return whole.ndim == 3 and bool(np.abs(whole[:, :-1] - early).max() <= rounding * np.abs(early).max())
