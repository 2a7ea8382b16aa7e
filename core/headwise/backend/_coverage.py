"""Keeps a call away from attention kernels that were written without one of its options in mind."""

from functools import cache
from typing import Any

from headwise.backend._base import Backend
from headwise.backend._formulas.attention import DenseAttention
from headwise.backend._tiled_attention import TiledAttention
from headwise.backend._types import Array, AttentionCall

_KERNELS = ("attention", "attention_weights", "attention_backward", "attention_value_backward", "attention_relevance")


def covered_options(backend: Backend) -> frozenset[str]:
    """The options of attention that reach this backend's own kernels.

    They are those that every class which defines one of the kernels names in its own `attention_options`. It is not
    inherited, since a subclass that overrides a kernel may know nothing of an option that its base has learnt since.
    """
    own = vars(backend)
    patched = not own.keys().isdisjoint(_KERNELS)
    declared = _declared(type(backend).__mro__)
    return declared.intersection(own.get("attention_options", () if patched else declared))


@cache
def _declared(classes: tuple[type, ...]) -> frozenset[str]:
    authors = [vars(each) for each in classes if not vars(each).keys().isdisjoint(_KERNELS)]
    return frozenset(Backend.attention_options).intersection(*(each.get("attention_options", ()) for each in authors))


def kernels_for(backend: Backend, call: AttentionCall) -> Any:
    """`backend`, or a stand-in whose attention kernels are the shared ones. One call always gets the same."""
    options = call.options
    return backend if not options or options <= covered_options(backend) else _Shared(backend)


class _Shared:
    """The tiled code if the backend is built on it, and otherwise the dense formula."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._base = backend, TiledAttention if isinstance(backend, TiledAttention) else Backend

    def __getattr__(self, kernel: str) -> Any:
        return getattr(self._base, kernel).__get__(self._backend)

    def attention_value_backward(self, grad: Array, call: AttentionCall, out: Array, saved: Any) -> Array:
        if isinstance(self._backend, TiledAttention):
            return TiledAttention.attention_value_backward(self._backend, grad, call, out, saved)
        return DenseAttention(self._backend, call).value_backward(grad)  # the default asks the backend's own backward
