"""The SiLU gate, in one pass. Arrays are (rows, WIDTH)."""

from typing import Any

from headwise.backend import Array
from headwise_numpy._compiled.vectors import LANES, absolute, array, compiled, exp, helper, load, store, where_less

WIDTH = LANES
_IN, _OUT = array(2, "C"), array(2, "C", written=True)


@helper
def sigmoid(x: Any) -> Any:
    small = exp(0 - absolute(x))
    return where_less(x, 0, small, 1) / (1 + small)


@compiled(_IN, _IN, _OUT)
def silu_gate(gate: Array, up: Array, out: Array) -> None:
    for i in range(len(out)):
        x = load(gate, i, 0)
        store(out, i, 0, x * sigmoid(x) * load(up, i, 0))


@compiled(_IN, _IN, _IN, _OUT, _OUT)
def silu_gate_modified_backward(grad: Array, gate: Array, up: Array, d_gate: Array, d_up: Array) -> None:
    for i in range(len(grad)):
        x = load(gate, i, 0)
        half = 0.5 * sigmoid(x) * load(grad, i, 0)
        store(d_gate, i, 0, half * load(up, i, 0))
        store(d_up, i, 0, half * x)
