"""The kernel calls that a checkpoint makes, as rows of the tables."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import headwise as hw
from headwise.backend import Array, AttentionCall, DeltaRuleCall, ReferenceBackend
from headwise.services import PathLike, collect
from headwise_conformance._row_cases import row_case
from headwise_conformance._selection import Selection
from headwise_conformance._tables import TABLES
from headwise_conformance._tables.attention import Attention
from headwise_conformance._tables.attention_options import AttentionOptions

_SENTENCE = "The tide went out at noon, and by evening the boats lay on the sand where the children had been digging."
_LONG = " ".join([_SENTENCE] * 12)  # more than 256 tokens
_MAX_TRAINED = 1 << 24  # a larger weight's gradient is left out, to spare memory
_PLAIN = ReferenceBackend()


def of_model(selection: Selection, model: PathLike, given: PathLike | None) -> Selection:
    """`given` is a text, or the `Path` of an image. Without it the prompt is a long one, if the model takes that."""
    if not isinstance(model, str | os.PathLike):
        raise hw.ConfigError(f"model must be a checkpoint's name or folder, got a {type(model).__name__}")
    option = () if given is None else ("--image" if isinstance(given, Path) else "--text", str(given))
    selection = replace(selection, pool=(), source=("--model", os.fspath(model), *option))
    if given is None:
        with suppress(hw.HeadwiseError):
            return replace(selection, pool=_names(model, _LONG))
    return replace(selection, pool=_names(model, _SENTENCE if given is None else given))


def _names(model: PathLike, given: PathLike) -> tuple[str, ...]:
    adapted = (adapt(model, given) for adapt in collect("headwise_diff_adapters")[0])
    if (pair := next(filter(None, adapted), None)) is None:
        raise hw.ConfigError(f"no installed plugin can run {os.fspath(model)!r} on one text or image")
    (module, x, *_), recorder = pair, _Recorder()
    module.to(recorder).set_training(False)
    with hw.inference():
        if hasattr(module, "new_cache") and x.shape[1] > 1:
            cache = module.new_cache()
            module(x[:, :-1], cache=cache)
            module(x[:, -1:], cache=cache)
        else:
            module(x)
    return tuple(recorder.names)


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
    """Notes the forward calls. A row has the reverse kernels too."""

    attention_options = ReferenceBackend.attention_options

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def _note(self, kernel: str, **values: Any) -> None:
        table = TABLES[kernel]
        if (row := table.read(table.spell(table.plainest | values))) is None:
            raise hw.ConfigError(f"the model makes a call of {kernel} that its table cannot spell: {values}")
        self.names |= dict.fromkeys(row_case(table, row, dtype).name for dtype in table.dtypes)

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        outputs, inputs = weight.shape
        kinds = {"bias": _yes(bias is not None), "weight": "frozen" if weight.size > _MAX_TRAINED else "trained"}
        layout = "transposed" if _layout(weight) == "transposed" else "packed" if _layout(x) == "packed" else "fused"
        self._note("linear", **_leading(x), inputs=inputs, outputs=outputs, layout=layout, **kinds)
        if stored := _stored(weight):
            narrow = {"bias": kinds["bias"], "stored": stored, "memory": "mapped"}
            self._note("narrow_linear", **_leading(x), inputs=inputs, outputs=outputs, **narrow)
        return _PLAIN.linear(x, weight, bias)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        kinds = {"kind": "layer" if center else "rms", "bias": _yes(bias is not None)}
        layout = _layout(x).replace("cached", "fused")
        self._note("norm", **_leading(x, True), width=x.shape[-1], eps=float(eps), layout=layout, **kinds)
        return _PLAIN.norm(x, weight, bias, eps, center)

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        width, rotary_dim, pairs = x.shape[-1], 2 * cos.shape[-1], "interleaved" if interleaved else "half"
        kinds = {"rotary_dim": "all" if rotary_dim == width else rotary_dim, "pairs": pairs}
        self._note("rope", **_leading(x, True), width=width, layout=_layout(x), **kinds)
        return _PLAIN.rope(x, cos, sin, interleaved)

    def activation(self, x: Array, kind: str) -> Array:
        self._activation(x, kind, False)
        return _PLAIN.activation(x, kind)

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        self._activation(gate, kind, True)
        return _PLAIN.gated_activation(gate, up, kind)

    def _activation(self, x: Array, kind: str, gated: bool) -> None:
        layout = _layout(x) if _layout(x) in ("packed", "transposed") else "fused"
        self._note("activation", **_leading(x), width=x.shape[-1], kind=kind, gated=_yes(gated), layout=layout)

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        table = AttentionOptions() if call.options else Attention()
        self._note(table.name, **table.row_of(call), layout=_layout(call.k if call.q.shape[2] == 1 else call.q))
        return _PLAIN.attention(call, keep)

    def delta_rule(self, call: DeltaRuleCall, keep: bool) -> tuple[Array, Array, Any]:
        sizes = dict(zip(("batch", "heads", "tokens", "width"), call.q.shape, strict=True))
        kinds = {
            "order": "decay_first" if call.decay_first else "decay_last",
            "state": "given" if np.any(call.state) else "zero",
            "layout": _layout(call.v) if _layout(call.v) in ("packed", "split") else "fused",
        }
        self._note(
            "delta_rule", **sizes, value_width=call.v.shape[3], scale=float(call.scale), gates="float32", **kinds
        )
        return _PLAIN.delta_rule(call, keep)

    def write_rows(self, buffer: Array, start: int, rows: Array) -> Array:
        if rows.ndim == 4:
            self._note(
                "arrays", **dict(zip(("batch", "heads", "tokens", "width"), rows.shape, strict=True)), start=start
            )
        return _PLAIN.write_rows(buffer, start, rows)
