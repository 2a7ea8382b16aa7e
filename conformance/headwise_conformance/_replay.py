"""Replays a checkpoint's kernel calls on their real activations, one at a time.

The model runs on the reference, in a thread that waits at each call until the next one is asked for. So only the model
and one call's arrays are in memory.
"""

import math
import os
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import headwise as hw
from headwise._internal.services import PathLike, collect
from headwise.backend import Array, AttentionCall, DeltaRuleCall, ReferenceBackend
from headwise_conformance._case import Case
from headwise_conformance._checks.row_call import RowCall
from headwise_conformance._subjects import Hosts
from headwise_conformance._tables import TABLES
from headwise_conformance._tables.attention import Attention
from headwise_conformance._tables.attention_options import AttentionOptions
from headwise_conformance._tables.delta_rule import OPERANDS
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Trial, UnsupportedError, wide_dtype

_SENTENCES = (
    "The tide went out at noon, and by evening the boats lay on the sand where the children had been digging.",
    "In 1887 the harbour board paid 4,250 pounds for a sea wall; it lasted eleven winters.",
    'Nobody asked why.\n\n"Is the ferry still running?" said Ingrid, who had missed it twice.',
    "def depth(t): return 3.5 + 2.0 * cos(t / 12.42)",
)
_SENTENCE_COUNTS = (20, 8, 1)  # the first has about 450 tokens
_CHUNK = 70  # tokens that follow the prompt and the step in one call
_MAX_TRAINED = 1 << 24  # a larger weight's gradient is left out, to spare memory
_PLAIN = ReferenceBackend()


class _Call(NamedTuple):
    table: Table
    row: Values
    hosts: Hosts


class Replay:
    """`given` is a text, or the `Path` of an image. Without it the prompt is the longest that the model takes."""

    def __init__(self, model: PathLike, given: PathLike | None) -> None:
        if not isinstance(model, str | os.PathLike):
            raise hw.ConfigError(f"model must be a checkpoint's name or folder, got a {type(model).__name__}")
        self.model, self.given = os.fspath(model), given
        option = () if given is None else ("--image" if isinstance(given, Path) else "--text", str(given))
        self.arguments = ("--model", self.model, *option)
        self._calls: Generator[_Call] | None = None
        self._index = -1

    @cached_property
    def cases(self) -> list[Case]:
        """It runs the model, and lets go of it."""
        names = (
            f"model/{table.subject}/{table.spell(row)}/call.{index}/{dtype}"
            for index, (table, row, _) in enumerate(self._run())
            for dtype in table.dtypes
        )
        return [case for case in map(self.by_name, names) if case]

    def by_name(self, name: str) -> Case | None:
        if not name.startswith("model/"):
            return None
        _, subject, text, call, _ = name.split("/")
        table = TABLES[subject.partition(".")[2]]
        return Case(name, table.size(table.row(text)), partial(self._check, int(call.partition(".")[2])), table.name)

    def close(self) -> None:
        if self._calls is not None:
            self._calls.close()
        self._calls, self._index = None, -1
        vars(self).pop("_current", None)

    def _check(self, index: int, trial: Trial) -> None:
        if self._calls is None or index < self._index:
            self.close()
            self._calls = self._run()
        while self._index < index:
            self._current, self._index = next(self._calls), self._index + 1
        table, row, hosts = self._current
        if "stored" in row and not trial.backend.takes_narrow(row["stored"]):
            raise UnsupportedError(f"{trial.backend.name} takes no weights in {row['stored']}")
        dtypes = {name: wide_dtype(trial.dtype) if name in table.wide(row) else trial.dtype for name in hosts}
        rounded = {name: _rounded(name, x, dtypes[name]) for name, x in hosts.items()}
        call = RowCall(table, row | {"profile": "real"}, trial, hosts=rounded)
        call.judge(call.passes(trial))

    def _run(self) -> Generator[_Call]:
        if self.given is not None:
            return _calls_of(*_adapted(self.model, self.given))
        for length in _SENTENCE_COUNTS:
            with suppress(*([hw.HeadwiseError] if length > 1 else [])):
                return _calls_of(*_adapted(self.model, " ".join((_SENTENCES * length)[:length])))
        raise AssertionError


def _rounded(name: str, x: Array, dtype: str) -> Array:
    """In float64, as the reference needs. A large weight stays in float32, which its matmul widens by itself."""
    if x.dtype.kind != "f":
        return x
    narrow = x.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype, copy=False) if dtype != "float64" else x
    if dtype == "float16" and (np.isinf(narrow) > np.isinf(x)).any():
        raise UnsupportedError(f"the model's {name} overflows float16 here")
    return narrow.astype(np.float32 if name == "weight" and x.size > _MAX_TRAINED else np.float64, copy=False)


def _adapted(model: str, given: PathLike) -> tuple[Any, Array]:
    adapted = (adapt(model, given) for adapt in collect("headwise_diff_adapters")[0])
    if (found := next(filter(None, adapted), None)) is None:
        raise hw.ConfigError(f"no installed plugin can run {model!r} on one text or image")
    return found[0], found[1]


def _calls_of(module: Any, x: Array) -> Generator[_Call]:
    """Those of a prompt, of one step, and of more tokens after them."""
    calls, go_on = SimpleQueue[_Call | BaseException | None](), SimpleQueue[bool]()

    def hand_over(call: _Call) -> None:
        calls.put(call)
        if not go_on.get():
            raise GeneratorExit

    def run() -> None:
        try:
            module.to(_Recorder(hand_over)).set_training(False)
            with hw.inference():
                if not hasattr(module, "new_cache") or x.shape[1] < 2:
                    module(x)
                else:
                    module(x[:, :-1], cache=(cache := module.new_cache()))
                    module(x[:, -1:], cache=cache)
                    with suppress(hw.HeadwiseError):  # the model may have no more positions
                        module(x[:, :_CHUNK], cache=cache)
            calls.put(None)
        except BaseException as error:
            calls.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        while (call := calls.get()) is not None:
            if isinstance(call, BaseException):
                raise call
            yield call
            go_on.put(True)
    finally:
        go_on.put(False)


def _layout(x: Array) -> str:
    if x.flags.c_contiguous:
        return "packed"
    if x.strides[-1] != x.itemsize:
        return "transposed"
    if x.ndim == 4 and x.strides[1] < x.strides[2]:
        return "split"
    return "cached" if x.strides[-2] == x.shape[-1] * x.itemsize else "fused"


def _leading(x: Array, heads: bool = False) -> dict[str, int]:
    *outer, tokens = x.shape[:-1] or (1,)
    found = {"heads": outer.pop() if len(outer) > 1 else 0} if heads else {}
    return found | {"batch": math.prod(outer) if outer else 0, "tokens": tokens}


def _stored(weight: Array) -> str | None:
    """The 16-bit dtype that a widened weight came from, judged by its first rows."""
    first = weight[:16]
    for dtype in (ml_dtypes.bfloat16, np.float16):
        with np.errstate(over="ignore"):
            if first.any() and np.array_equal(first.astype(dtype).astype(first.dtype), first):
                return np.dtype(dtype).name
    return None


def _yes(flag: object) -> str:
    return "yes" if flag else "no"


class _Recorder(ReferenceBackend):
    """Hands over each forward call. A row has the reverse kernels too."""

    attention_options = ReferenceBackend.attention_options

    def __init__(self, hand_over: Callable[[_Call], None]) -> None:
        self._hand_over = hand_over

    def _note(self, kernel: str, arrays: dict[str, Array | None], **values: Any) -> None:
        table = TABLES[kernel]
        if (row := table.read(table.spell(table.plainest | values))) is None:
            raise hw.ConfigError(f"the model makes a call of {kernel} that its table cannot spell: {values}")
        self._hand_over(_Call(table, row, {name: x for name, x in arrays.items() if x is not None}))

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        outputs, inputs = weight.shape
        kinds = {"bias": _yes(bias is not None), "weight": "frozen" if weight.size > _MAX_TRAINED else "trained"}
        layout = "transposed" if _layout(weight) == "transposed" else "packed" if _layout(x) == "packed" else "fused"
        arrays = {"x": x, "weight": weight, "bias": bias}
        self._note("linear", arrays, **_leading(x), inputs=inputs, outputs=outputs, layout=layout, **kinds)
        if stored := _stored(weight):
            narrow = {"bias": kinds["bias"], "stored": stored, "memory": "mapped"}
            self._note("narrow_linear", arrays, **_leading(x), inputs=inputs, outputs=outputs, **narrow)
        return _PLAIN.linear(x, weight, bias)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        kinds = {"kind": "layer" if center else "rms", "bias": _yes(bias is not None)}
        layout = _layout(x).replace("cached", "fused")
        arrays = {"x": x, "weight": weight, "bias": bias}
        self._note("norm", arrays, **_leading(x, True), width=x.shape[-1], eps=float(eps), layout=layout, **kinds)
        return _PLAIN.norm(x, weight, bias, eps, center)

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        width, rotary_dim, pairs = x.shape[-1], 2 * cos.shape[-1], "interleaved" if interleaved else "half"
        kinds = {"rotary_dim": "all" if rotary_dim == width else rotary_dim, "pairs": pairs}
        self._note(
            "rope", {"x": x, "cos": cos, "sin": sin}, **_leading(x, True), width=width, layout=_layout(x), **kinds
        )
        return _PLAIN.rope(x, cos, sin, interleaved)

    def activation(self, x: Array, kind: str) -> Array:
        self._activation(x, kind, None)
        return _PLAIN.activation(x, kind)

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        self._activation(gate, kind, up)
        return _PLAIN.gated_activation(gate, up, kind)

    def _activation(self, x: Array, kind: str, up: Array | None) -> None:
        layout = _layout(x) if _layout(x) in ("packed", "transposed") else "fused"
        kinds = {"kind": kind, "gated": _yes(up is not None), "layout": layout}
        self._note("activation", {"x": x, "up": up}, **_leading(x), width=x.shape[-1], **kinds)

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        table = AttentionOptions() if call.options else Attention()
        arrays = {name: getattr(call, name) for name in ("q", "k", "v", "bias", "sinks", "relative_bias", "positions")}
        arrays |= {name: getattr(call.visibility, name) for name in ("mask", "key_mask", "first_key", "last_key")}
        self._note(table.name, arrays, **table.row_of(call), layout=_layout(call.k if call.q.shape[2] == 1 else call.q))
        return _PLAIN.attention(call, keep)

    def delta_rule(self, call: DeltaRuleCall, keep: bool) -> tuple[Array, Array, Any]:
        sizes = dict(zip(("batch", "heads", "tokens", "width"), call.q.shape, strict=True))
        kinds = {
            "order": "decay_first" if call.decay_first else "decay_last",
            "state": "given" if np.any(call.state) else "zero",
            "layout": _layout(call.v) if _layout(call.v) in ("packed", "split") else "fused",
        }
        arrays = dict(zip(OPERANDS, (*call.sequences, call.state), strict=True))
        self._note(
            "delta_rule",
            arrays,
            **sizes,
            value_width=call.v.shape[3],
            scale=float(call.scale),
            gates="float32",
            **kinds,
        )
        return _PLAIN.delta_rule(call, keep)
