"""A backend whose attention is one function, and whose arrays are those of another backend."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import headwise as hw
from headwise._internal.checks import one_of
from headwise.backend import Array, AttentionCall, AttentionSignals, Backend
from headwise_conformance._functions.conventions import CONVENTIONS, visible
from headwise_conformance._functions.libraries import Pullback, vjp
from headwise_conformance._trial import CheckError, Host, NoGradientError, UnsupportedError, finished

_OPERANDS = ("q", "k", "v", "bias", "sinks", "relative_bias")
_DEFAULT_DTYPES = ("float32", "float16", "bfloat16")  # few kernels have float64, and many compute it in float32
_MASKED_ROWS = "queries that see no key get other values than zeros; that is a convention, so they were left out"


class FunctionBackend(Backend):
    """Attributes:
    uncovered: the dimensions of the attention tables for which the function has no parameter.
    notes: what the case under way has found out about the function.
    seconds: the time spent in the function and its backward pass so far.
    """

    attention_options = Backend.attention_options

    def __init__(
        self, function: Callable[..., Array], library: Backend, convention: str, dtypes: Sequence[str] | None
    ) -> None:
        if not callable(function):
            raise hw.ConfigError(f"fn must be a function of q, k and v, got a {type(function).__name__}")
        self.checked_function, self._library = function, library
        self._convention = CONVENTIONS[one_of("convention", convention, CONVENTIONS)]
        self._label = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._parameters = _keywords(function, self._label, convention)
        self.name, self.xp, self.device = f"{self._label} on {library.name}", library.xp, library.device
        self.mutable, self.seconds, self.notes = library.mutable, 0.0, set[str]()
        asked = [dtypes] if isinstance(dtypes, str) else dtypes
        asked = [name for name in _DEFAULT_DTYPES if name in library.dtypes] if asked is None else asked
        self.dtypes = tuple(one_of(f"a dtype on {library.name}", name, library.dtypes) for name in asked)
        needs = self._convention.needs
        self.uncovered = tuple(name for name in needs if self._parameters.isdisjoint(needs[name]))

    def owns(self, array: object) -> bool:
        return self._library.owns(array)

    def to_numpy(self, array: Array) -> Host:
        return self._library.to_numpy(array)

    def from_numpy(self, array: Host, dtype: str | None = None) -> Array:
        return self._library.from_numpy(array, dtype)

    def dtype_name(self, array: Array) -> str:
        return self._library.dtype_name(array)

    def arange(self, start: int, stop: int) -> Array:
        return self._library.arange(start, stop)

    def synchronize(self) -> None:
        self._library.synchronize()

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        """`saved` is the operands' names with their pullback, or the reason why there is none."""
        options = self._options(call)
        names = [name for name in _OPERANDS if getattr(call, name) is not None]
        names = [name for name in names if name != "bias" or "alibi_slopes" not in options]

        def traced(*arrays: Array) -> Array:
            each = replace(call, **dict(zip(names, arrays, strict=True)))
            return self._apply(each, self._options(each) if len(names) > 3 else options)

        saved: tuple[list[str], Pullback] | str | None = None
        if keep:
            try:
                out, pullback = vjp(traced, [getattr(call, name) for name in names])
                saved = names, pullback
            except Exception as error:  # if it is not about gradients, the plain call raises it again
                saved = str(error).partition("\n")[0]
        if not isinstance(saved, tuple):
            out = self._apply(call, options)
        seeing = self._seeing_rows(call, out)
        return out if seeing is None else self.xp.where(seeing, out, 0.0), (saved, seeing)

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        way_back, seeing = saved
        if not isinstance(way_back, str):
            names, pullback = way_back
            try:
                grads = self._timed(pullback, grad if seeing is None else self.xp.where(seeing, grad, 0.0))
                return AttentionSignals(**dict(zip(names, grads, strict=True)))
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
                    raise
                way_back = str(error).partition("\n")[0]
        raise NoGradientError(f"gradients were not checked: {way_back}")

    def _options(self, call: AttentionCall) -> dict[str, Any]:
        spelled = self._convention.options(call, self._library, self._parameters)
        options = {name: value for name, value in spelled.items() if value is not None}
        if call.q.shape[2] == 1 and "causal" not in self._parameters:
            options.pop("causal", None)  # one query sees every key anyway
        if missing := [name for name in options if name not in self._parameters]:
            raise UnsupportedError(f"{self._label} has no parameter {missing[0]}")
        return options

    def _apply(self, call: AttentionCall, options: dict[str, Any]) -> Array:
        def swapped(x: Array) -> Array:
            return self.xp.permute_dims(x, (0, 2, 1, 3)) if self._convention.tokens_first else x

        try:
            out = self._timed(self.checked_function, *map(swapped, (call.q, call.k, call.v)), **options)
        except NotImplementedError as refusal:
            raise UnsupportedError(f"{self._label} declines: {refusal}".partition("\n")[0]) from refusal
        shape = (*swapped(call.q).shape[:3], call.v.shape[3])
        if (found := tuple(out.shape) if hasattr(out, "shape") else type(out).__name__) != shape:
            raise CheckError(f"{self._label} must return one array of shape {shape}, got {found}")
        return swapped(out)

    def _timed(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        finished(self, arguments)
        started = time.perf_counter()
        result = function(*arguments, **options)
        finished(self, result if isinstance(result, tuple) else [result])
        self.seconds += time.perf_counter() - started
        return result

    def _seeing_rows(self, call: AttentionCall, out: Array) -> Array | None:
        """True at the queries that see a key, or None if all do. The others may get anything finite."""
        mask = visible(call.visibility, call, self._library)
        seen = np.ones((1, 1, 1, 1), bool) if mask is None else self.to_numpy(mask)
        seen = seen if call.bias is None else seen & (self.to_numpy(call.bias) != -math.inf)
        if (seeing := seen.any(axis=-1, keepdims=True)).all() or not self.owns(out):
            return None
        values = np.where(seeing, 0, self.to_numpy(out))
        if np.isfinite(values).all():
            self.notes.update([_MASKED_ROWS] if values.any() else [])
        elif all(np.isfinite(self.to_numpy(x)).all() for x in (call.q, call.k, call.v)):
            raise CheckError("a query that sees no key gives NaN or infinity; it may give zeros, or anything finite")
        return self.from_numpy(np.asarray(seeing))


def _keywords(function: Callable[..., Any], label: str, convention: str) -> set[str]:
    """The convention's keywords that `function` takes. With `**options`, or as a builtin, it takes them all."""
    known = {name for names in CONVENTIONS[convention].needs.values() for name in names} | {"seed", "alibi_slopes"}
    try:
        signature = inspect.signature(function)
    except ValueError:
        return known
    try:
        bound = signature.bind_partial("q", "k", "v")
    except TypeError:
        raise hw.ConfigError(
            f"{label} must take q, k and v as its first three arguments, but takes {signature}"
        ) from None
    rest = [each for name, each in signature.parameters.items() if name not in bound.arguments]
    if needed := [p.name for p in rest if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
        raise hw.ConfigError(f"{label}'s parameter {needed[0]} needs a default: an option that is off is not passed")
    if any(each.kind is each.VAR_KEYWORD for each in rest):
        return known
    names = {each.name for each in rest}
    for other, each in CONVENTIONS.items():
        foreign = names & {name for keywords in each.needs.values() for name in keywords} - known
        if foreign and not names & known - {"scale", "causal", "softcap"}:
            raise hw.ConfigError(
                f"{label} takes {min(foreign)}, which the convention {other!r} has and {convention!r} lacks"
            )
    return names & known
