"""A module's weight."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from headwise.backend import Array, Backend, NarrowWeight


@dataclass(eq=False, repr=False)
class Parameter:
    """A weight. `grad` is None until a backward pass adds to it, and again after `zero_grad`.

    One from a 16-bit checkpoint may be kept as a `NarrowWeight`. Reading `data` then widens it for good, since the
    reader may go on to write to it.
    """

    data: Array
    grad: Array | None = None
    requires_grad: bool = True

    @property
    def stored(self) -> Array:
        """`data`, or the `NarrowWeight` that stands for it. It is for reading alone."""
        weight = vars(self).get("_16_bit")
        return self.data if weight is None else weight

    def stored_for(self, backend: Backend) -> Array:
        """`stored`, if the backend's matmuls take it, and otherwise `data`."""
        weight = vars(self).get("_16_bit")
        return weight if weight is not None and backend.takes_narrow(weight.stored_dtype) else self.data

    def __repr__(self) -> str:
        return f"Parameter(shape={tuple(self.stored.shape)}, requires_grad={self.requires_grad})"

    def __setattr__(self, name: str, value: object) -> None:
        own = vars(self)
        if name == "data" and isinstance(value, NarrowWeight):
            own["_16_bit"] = value
            own.pop("data", None)
            return
        super().__setattr__(name, value)
        if name == "data":
            own.pop("_16_bit", None)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            own = vars(self)
            if name == "data" and (weight := own.get("_16_bit")) is not None:
                own.setdefault("data", weight.widened())  # another thread may be doing the same
                own.pop("_16_bit", None)
            return object.__getattribute__(self, name)
