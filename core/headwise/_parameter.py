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
        narrow = vars(self).get("_narrow")
        return self.data if narrow is None else narrow

    def stored_for(self, backend: Backend) -> Array:
        """`stored`, if the backend's products take it, and otherwise `data`."""
        narrow = vars(self).get("_narrow")
        return narrow if narrow is not None and backend.takes_narrow(narrow.stored_dtype) else self.data

    def __repr__(self) -> str:
        return f"Parameter(shape={tuple(self.stored.shape)}, requires_grad={self.requires_grad})"

    def __setattr__(self, name: str, value: object) -> None:
        own = vars(self)
        if name == "data" and isinstance(value, NarrowWeight):
            own["_narrow"] = value
            own.pop("data", None)
            return
        super().__setattr__(name, value)
        if name == "data":
            own.pop("_narrow", None)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            own = vars(self)
            if name == "data" and (narrow := own.get("_narrow")) is not None:
                own.setdefault("data", narrow.widened())  # another thread may be doing the same
                own.pop("_narrow", None)
            return object.__getattribute__(self, name)
