"""Runs a function of this package with a record, and hands back its reverse passes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from headwise._checks import native_array
from headwise._devices import Device, backend_of, get_backend
from headwise._errors import ConfigError, UnsupportedRuleError
from headwise._inference import current_keep
from headwise._lrp import DEFAULT_CONFIG, LRPConfig
from headwise._op import Pass
from headwise._record import Record
from headwise._tape import Keep, Tape
from headwise._value import Value
from headwise.backend import Array


class Call:
    """One call of a function: its tape, and its arrays, checked to share a device and a dtype.

    A function opens one with its first array, takes the others through `array`, and returns `finish(...)`.
    """

    def __init__(self, device: Device, name: str, first: object) -> None:
        backend = (backend_of(first) if device is None else None) or get_backend(device)
        self.dtype = backend.dtype_name(native_array(name, first, backend, *backend.dtypes))
        self._request = _request.get()
        self.tape = Tape(backend, Keep.NOTHING if self._request is None else Keep.EVERYTHING)
        self.inputs: dict[str, Value] = {}
        self.outputs: Sequence[Value] = ()
        self._given: list[object] = []

    def array(self, name: str, array: object, *other_dtypes: str) -> Value:
        self._given.append(array)
        self.inputs[name] = self.tape.input(native_array(name, array, self.tape.backend, self.dtype, *other_dtypes))
        return self.inputs[name]

    def finish(self, *outputs: Value) -> Any:
        self.outputs = outputs
        if self._request is not None:
            self._request.calls.append(self)
        given = () if current_keep.get() is Keep.NOTHING else self._given
        results = tuple(self.tape.backend.hand_back(output.data, given, False) for output in outputs)
        return results[0] if len(results) == 1 else results


@dataclass
class _Request:
    calls: list[Call] = field(default_factory=list)


_request: ContextVar[_Request | None] = ContextVar("headwise_vjp", default=None)


class Pullback:
    """The reverse passes of one call. Each gives a tuple with one entry for each array, and may be repeated."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def backward(self, grad: Any) -> tuple[Array, ...]:
        """The gradients. Where the function returns a pair, `grad` is a pair, in which None stands for zeros."""
        return tuple(self.record.reverse(Pass.GRADIENT, self._each(grad)).signals)

    def propagate_relevance(self, relevance: Any, config: LRPConfig = DEFAULT_CONFIG) -> tuple[Array, ...]:
        """The relevance, in float32 or better."""
        return tuple(self.record.reverse(Pass.RELEVANCE, self._each(relevance), config).signals)

    def _each(self, signal: Any) -> Sequence[Array | None]:
        count = len(self.record.outputs)
        if count == 1:
            return [signal]
        if not isinstance(signal, tuple | list) or len(signal) != count:
            raise ConfigError(
                f"the function has {count} outputs, so the signal must be a tuple of {count} arrays or None"
            )
        return signal


def _check_rule(config: LRPConfig) -> None:
    if config.rule != "epsilon":
        raise UnsupportedRuleError(f"attention implements only the relevance rule 'epsilon', got {config.rule!r}")


def vjp(fn: Callable[..., Any], *arrays: Any, wrt: Sequence[str] = (), **options: Any) -> tuple[Any, Pullback]:
    """Return `fn(*arrays, **options)` and its reverse passes. `wrt` names keyword arrays that get entries too.

    The pullback refers to the arrays and the output without copying them, so leave them unchanged while you use it.
    """
    if not getattr(fn, "__module__", "").startswith("headwise.functional.") or fn is vjp:
        raise ConfigError(f"fn must be a function of headwise.functional, got {fn!r}")
    request = _Request()
    token = _request.set(request)
    try:
        result = fn(*arrays, **options)
    finally:
        _request.reset(token)
    (call,) = request.calls
    positional = [name for name in list(inspect.signature(fn).parameters)[: len(arrays)] if name in call.inputs]
    extra = [wrt] if isinstance(wrt, str) else list(wrt)
    given = [name for name in call.inputs if name not in positional]
    if unknown := [name for name in extra if name not in given]:
        raise ConfigError(f"wrt must name keyword arrays of this call ({', '.join(given) or 'none'}), got {unknown}")
    return result, Pullback(
        Record(call.tape, [call.inputs[name] for name in positional + extra], call.outputs, _check_rule)
    )
