"""The switch that stops forward passes from remembering anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from headwise._tape import Keep

current_keep: ContextVar[Keep] = ContextVar("headwise_keep", default=Keep.EVERYTHING)


@contextmanager
def inference(enabled: bool = True) -> Iterator[None]:
    """Within this block, and in this thread or task alone, modules keep nothing for a reverse pass."""
    token = current_keep.set(Keep.NOTHING if enabled else Keep.EVERYTHING)
    try:
        yield
    finally:
        current_keep.reset(token)
