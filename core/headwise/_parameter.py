"""A module's weight."""

from dataclasses import dataclass

from headwise.backend import Array


@dataclass(eq=False, repr=False)
class Parameter:
    """A weight. `grad` is None until a backward pass adds to it, and again after `zero_grad`."""

    data: Array
    grad: Array | None = None
    requires_grad: bool = True

    def __repr__(self) -> str:
        return f"Parameter(shape={tuple(self.data.shape)}, requires_grad={self.requires_grad})"
