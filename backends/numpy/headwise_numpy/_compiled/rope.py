"""RoPE, in one pass."""

from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.memory import FLOAT32, address_of, fetch, number, put
from headwise_numpy._compiled.team import pieces
from headwise_numpy._compiled.vectors import LANES, array, compiled, kernel

_WORD = types.int64
_PIECE = 1 << 13  # elements


@compiled(*[_WORD] * 5, types.boolean, types.float32, _WORD)
def rotate(x: int, cos: int, sin: int, width: int, pairs: int, interleaved: bool, sign: float, out: int) -> None:
    """One head of one token. Vectors are addresses, and `sign` multiplies the angles."""
    whole = 0 if interleaved else pairs - pairs % LANES
    for at in range(0, 4 * whole, 4 * LANES):
        a, b = fetch(x + at, FLOAT32), fetch(x + at + 4 * pairs, FLOAT32)
        c, s = fetch(cos + at, FLOAT32), fetch(sin + at, FLOAT32) * sign
        put(out + at, a * c - b * s)
        put(out + at + 4 * pairs, a * s + b * c)
    step, gap = (2, 1) if interleaved else (1, pairs)
    for i in range(whole, pairs):
        first, second, cosine, sine = number(x, step * i), number(x, step * i + gap), number(cos, i), number(sin, i)
        put(out + 4 * step * i, first * cosine - second * sine * sign)
        put(out + 4 * (step * i + gap), first * sine * sign + second * cosine)
    for j in range(2 * pairs, width):
        put(out + 4 * j, number(x, j))


@kernel(array(4), array(3, "C"), array(3, "C"), types.boolean, types.float32, array(4, written=True))
def forward(team: int, x: Array, cos: Array, sin: Array, interleaved: bool, sign: float, out: Array) -> None:
    """x is (N, H, L, D), and the tables (N or 1, L, pairs). The last axes of x and `out` are contiguous."""
    batch, heads, length, width = x.shape
    step = _PIECE // (heads * width) + 1
    for first in pieces(team, batch * length, step):
        for token in range(first, min(first + step, batch * length)):
            n, i = divmod(token, length)
            tables = address_of(cos[min(n, len(cos) - 1), i]), address_of(sin[min(n, len(cos) - 1), i])
            for h in range(heads):
                source, target = address_of(x[n, h, i]), address_of(out[n, h, i])
                rotate(source, *tables, width, cos.shape[2], interleaved, sign, target)
