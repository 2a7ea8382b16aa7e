"""Runs a user's own module inside one of ours, through its public methods."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from headwise._errors import UnsupportedRuleError
from headwise._inference import inference
from headwise._tape import Op, Signals, Tape, Walk
from headwise.backend import Array

if TYPE_CHECKING:
    from headwise._modules.module import Module


class ForeignOp(Op):
    """Such a module remembers only its latest call, so each rule runs this call's forward pass again."""

    def __init__(self, module: Module, options: dict[str, Any]) -> None:
        self.module, self.options = module, options

    def forward(self, tape: Tape, x: Array) -> Array:
        self.x = x
        own_cache = any(getattr(part, "use_cache", False) for _, part in self.module.named_modules())
        if own_cache or self.options.get("cache") is not None:  # a replay would add the tokens again
            tape.cached = True
        return self.module.forward(x, **self.options)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (self._replayed().backward(grad),)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        return (self._replayed().propagate_relevance(relevance, walk.config),)

    def modified_gradient(self, walk: Walk, grad: Array) -> Signals:
        raise UnsupportedRuleError(f"{type(self.module).__name__} has no relevance rule in gradient form")

    def _replayed(self) -> Module:
        with inference(False):
            self.module.forward(self.x, **self.options)
        return self.module
