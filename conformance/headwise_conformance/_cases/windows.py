"""`windowed_attention` and `ShiftedWindowAttention`."""

from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import ALL, case
from headwise_conformance._cases.attention import operands
from headwise_conformance._checks import (
    against_oracle,
    against_reference,
    conserves,
    contract,
    finite_differences,
    pads_hidden,
)
from headwise_conformance._oracle.attention import Attention
from headwise_conformance._oracle.rules import Rule
from headwise_conformance._oracle.windows import ShiftedWindow, Windows
from headwise_conformance._subjects import Function, Layer
from headwise_conformance._trial import Trial


def _function(name: str, length: int, size: int, shift: int, **options: Any) -> Function:
    function, draw = hw.functional.windowed_attention, partial(operands, queries=length, keys=length)
    return Function(f"windowed.{name}", function, draw, length, window_size=size, shift=shift, **options)


def _check_function(function: Function) -> None:
    given = function.options
    windows = Windows((function.size,), (given["window_size"],), (given["shift"],), given.get("mask_wrapped", False))

    def samples(a: dict[str, Any]) -> list[Attention]:
        return [Attention(*operands, sees=windows.sees) for operands in zip(a["q"], a["k"], a["v"], strict=True)]

    def relevance(a: dict[str, Any], arriving: Any, rule: Rule) -> dict[str, Any]:
        shares = [sample.relevance(r, rule) for sample, r in zip(samples(a), arriving, strict=True)]
        return {name: [getattr(share, name) for share in shares] for name in "qkv"}

    against_oracle(function, lambda a: [sample.output for sample in samples(a)], relevance)
    against_reference(function)
    finite_differences(function)


def _layer(name: str, grid: tuple[int, ...], size: Any, shift: Any, **options: Any) -> Layer:
    build = partial(hw.ShiftedWindowAttention, 10, 6, size, shift, num_kv_heads=2, head_dim=4, pad=True, **options)
    return Layer(f"shifted_window.{name}", build, (2, *grid, 10))


def _check_layer(layer: Layer, windows: Windows) -> None:
    def as_rows(batch: Any) -> Any:
        return np.reshape(batch, (len(batch), -1, 10)).tolist()

    def samples(a: dict[str, Any]) -> list[ShiftedWindow]:
        return [ShiftedWindow(x, a, 6, 2, windows) for x in as_rows(a["x"])]

    def relevance(a: dict[str, Any], arriving: Any, rule: Rule) -> Any:
        pairs = zip(samples(a), as_rows(arriving), strict=True)
        return np.reshape([sample.relevance(r, rule) for sample, r in pairs], layer.shape)

    against_oracle(layer, lambda a: np.reshape([sample.output for sample in samples(a)], layer.shape), relevance)
    against_reference(layer)
    finite_differences(layer)


MIXED = _function("mixed", 9, 3, 1)
# Real tokens lie on both sides of each seam: if filler took one side, the seam mask would have nothing to do.
ODD = _function("odd", 7, 4, 2, mask_wrapped=True, pad=True)
LINE = _layer("line", (7,), 3, 2, bias=False)
GRID = _layer("grid", (4, 5), (2, 3), (1, 1), mask_wrapped=True, relative_position_bias=True)
SWIN = _layer("swin", (9, 8), (7, 7), 3, mask_wrapped=True, mask_filler=False, relative_position_bias=True)

_check_function(MIXED)
_check_function(ODD)
against_reference(_function("wide.260", 260, 130, 65, mask_wrapped=True))
against_reference(_function("many.259", 259, 2, 1, pad=True))
contract(ODD)
_check_layer(LINE, Windows((7,), (3,), (2,), False))
_check_layer(GRID, Windows((4, 5), (2, 3), (1, 1), True))
against_reference(SWIN)
conserves(LINE, "cplrp")
contract(GRID)
pads_hidden(LINE)
pads_hidden(GRID)


@case("masks/windowed/odd_sizes_are_filled_before_the_roll", ALL, size=5)
def _(trial: Trial) -> None:
    for length, rest in ((5, 28 / 3), (4, 6.0), (3, 4.0)):
        q, v = trial.put(np.zeros((1, 1, length, 1))), trial.put(2.0 ** np.arange(length).reshape(1, 1, -1, 1))
        out = hw.functional.windowed_attention(q, q, v, 4, 2, mask_wrapped=True, pad=True, device=trial.backend)
        trial.close(f"output of length {length}", out, np.reshape([1.5] * 2 + [rest] * (length - 2), (1, 1, -1, 1)))


@case("errors/windowed/length_and_shift", ("float32",), size=6)
def _(trial: Trial) -> None:
    q = trial.put(np.zeros((1, 1, 6, 2)))
    with trial.raises(hw.ShapeError, "a length of 6 in windows of 4", "window_size"):
        hw.functional.windowed_attention(q, q, q, 4, device=trial.backend)
    with trial.raises(hw.ConfigError, "a shift of a whole window", "shift"):
        hw.functional.windowed_attention(q, q, q, 3, 3, device=trial.backend)
