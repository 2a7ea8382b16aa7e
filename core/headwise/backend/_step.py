"""A one-token step of a generation as plain data, for a backend to run without the modules that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from headwise.backend._types import Array, AttentionCall

if TYPE_CHECKING:
    from headwise.backend._base import Backend


class Instruction(NamedTuple):
    """`output = kernel(*inputs, *options)`. Values are known by number, and None stands for an absent one.

    `kernel` is "linear", "norm", "rope", "activation" or "gated_activation", as on `Backend`. Or else it is one of:

    - "add", of two values; or "shift", which widens one and adds a number;
    - "reshape", to a shape;
    - "attend", with the new q, k and v, the index of a `Past`, and the scale. It puts k and v into that past, and the
      query sees all of it.
    """

    kernel: str
    output: int
    inputs: tuple[int | None, ...]
    options: tuple[Any, ...] = ()


@dataclass(frozen=True)
class RecordedStep:
    """Attributes:
    shapes: those of all values, by number. They are the same in every step.
    weights: the values that are parameters. They may be changed in place between steps, so must not be copied.
    inputs: the values that each step is given: the token's embedding, and whatever follows from its position.
    """

    instructions: Sequence[Instruction]
    shapes: Sequence[tuple[int, ...]]
    weights: Mapping[int, Array]
    inputs: Sequence[int]
    output: int


@dataclass(slots=True)
class Past:
    """One layer's cache, in buffers (1, Hkv, capacity, width). Live tokens start at `first`. The new one is `stop`."""

    keys: Array
    values: Array
    first: int
    stop: int


StepRunner: TypeAlias = Callable[[Sequence[Array], Sequence[Past]], Array]
"""From a step's inputs and pasts to its output, which is the caller's to keep."""


class KernelByKernel:
    """A `StepRunner` that calls a backend's kernels in turn. A subclass may replace any of them with a method."""

    def __init__(self, backend: Backend, step: RecordedStep) -> None:
        self.backend, self._step = backend, step
        self._calls: list[tuple[Any, ...]] = [
            (getattr(self, kernel, None) or getattr(backend, kernel), *rest) for kernel, *rest in step.instructions
        ]

    def __call__(self, inputs: Sequence[Array], pasts: Sequence[Past]) -> Array:
        values: dict[int | None, Array] = {None: None}
        values.update(self._step.weights)  # type: ignore[arg-type]
        values.update(zip(self._step.inputs, inputs, strict=True))
        self.pasts = pasts
        with self.backend.guard():
            for kernel, output, operands, options in self._calls:
                values[output] = kernel(*[values[number] for number in operands], *options)
        return values[self._step.output]

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def shift(self, x: Array, offset: float) -> Array:
        return self.backend.widen(x) + offset

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return self.backend.xp.reshape(x, shape)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> Array:
        return self.backend.norm(x, weight, bias, eps, center)[0]

    def attend(self, q: Array, k: Array, v: Array, index: int, scale: float) -> Array:
        past, write = self.pasts[index], self.backend.write_rows
        past.keys, past.values = write(past.keys, past.stop, k), write(past.values, past.stop, v)
        live = (..., slice(past.first, past.stop + 1), slice(None))
        return self.backend.attention(AttentionCall(q, past.keys[live], past.values[live], scale), False)[0]
