"""RoPE in the "half" layout, in one pass."""

from headwise.backend import Array
from headwise_numpy._compiled.vectors import LANES, array, compiled, load, store


@compiled(array(4), array(4), array(4), array(4, written=True))
def rope(x: Array, cos: Array, sin: Array, out: Array) -> None:
    """Every last axis is contiguous, and that of `cos` and `sin` is a multiple of LANES long."""
    pairs = cos.shape[3]
    for n in range(x.shape[0]):
        for h in range(x.shape[1]):
            rows, cosines, sines, turned = x[n, h], cos[n, h], sin[n, h], out[n, h]
            for i in range(len(rows)):
                for at in range(0, pairs, LANES):
                    a, b, c, s = load(rows, i, at), load(rows, i, pairs + at), load(cosines, i, at), load(sines, i, at)
                    store(turned, i, at, a * c - b * s)
                    store(turned, i, pairs + at, a * s + b * c)
