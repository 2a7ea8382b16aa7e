"""Runs a user's own module inside one of ours, through its public methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headwise._inference import inference
from headwise._modules.padding import Padding
from headwise._op import Op, Signals, Walk
from headwise._tape import Tape
from headwise.backend import Array


class ForeignOp(Op):
    """Such a module remembers only its latest call, so each rule runs this call's forward pass again.

    That pass may draw other random numbers, as dropout does, so the attributes that this call set are put back too.
    The module is handed copies, since it may work in place.
    """

    def __init__(self, module: Any, options: dict[str, Any]) -> None:
        self.module = module
        self.options = {
            key: value.kept[..., 0] if isinstance(value, Padding) else value for key, value in options.items()
        }

    def forward(self, tape: Tape, x: Array) -> Array:
        if not tape.recording:
            return self.module.forward(x, **self.options)
        before = {part: dict(vars(part)) for _, part in self.module.named_modules()}
        own_cache = any(getattr(part, "use_cache", False) for part in before)
        if own_cache or self.options.get("cache") is not None:  # a replay would add the tokens again
            tape.cached = True
        with inference(False):
            self.x, y = x, self.module.forward(tape.backend.copy(x), **self.options)
        self.assigned = [
            (vars(part), name, value)
            for part, old in before.items()
            for name, value in vars(part).items()
            if name not in old or old[name] is not value
        ]
        return y

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        with self._replayed(walk):
            return (self.module.backward(walk.backend.copy(grad)),)

    def relevance(self, walk: Walk, relevance: Array) -> Signals:
        with self._replayed(walk):
            return (self.module.propagate_relevance(walk.backend.copy(relevance), walk.config),)

    @contextmanager
    def _replayed(self, walk: Walk) -> Iterator[None]:
        latest = [(members, name, members.get(name)) for members, name, _ in self.assigned]
        try:
            with inference(False):
                self.module.forward(walk.backend.copy(self.x), **self.options)
            for members, name, value in self.assigned:
                members[name] = value
            yield
        finally:  # so that a counter or a running mean does not count the replay
            for members, name, value in latest:
                members[name] = value
