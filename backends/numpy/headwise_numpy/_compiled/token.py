"""The kernels of one token. Their arrays are so small that NumPy's time would go on calls, not on arithmetic."""

import math

import numpy as np
from numba import types

from headwise.backend import Array
from headwise_numpy._compiled.vectors import array, compiled


@compiled(array(4), array(2), array(2), types.boolean, array(4, "C", written=True))
def rope(x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    """`x` is (1, H, 1, D), and the tables are (1, pairs)."""
    pairs = cos.shape[1]
    step, gap = (2, 1) if interleaved else (1, pairs)
    for h in range(x.shape[1]):
        row, turned = x[0, h, 0], out[0, h, 0]
        for i in range(pairs):
            a, b = row[step * i], row[step * i + gap]
            turned[step * i], turned[step * i + gap] = a * cos[0, i] - b * sin[0, i], a * sin[0, i] + b * cos[0, i]
        for j in range(2 * pairs, len(row)):
            turned[j] = row[j]


@compiled(array(4), array(4), array(4), types.float32, array(4, "C", written=True), fastmath={"reassoc", "contract"})
def attention(q: Array, k: Array, v: Array, scale: float, out: Array) -> None:
    """`q` is (1, H, 1, D), and sees every key."""
    group, scores = q.shape[1] // k.shape[1], np.empty(k.shape[2], np.float32)
    for kv in range(k.shape[1]):
        keys, values = np.ascontiguousarray(k[0, kv]), np.ascontiguousarray(v[0, kv])  # a cache's rows already are
        for h in range(kv * group, (kv + 1) * group):
            query, sums = q[0, h, 0] * scale, out[0, h, 0]
            peak, total = np.float32(-math.inf), np.float32(0)
            for j in range(len(keys)):
                score = np.float32(0)
                for d in range(len(query)):
                    score += query[d] * keys[j, d]
                scores[j], peak = score, max(peak, score)
            sums[:] = 0
            for j in range(len(keys)):
                weight = np.exp(scores[j] - peak)
                total += weight
                for d in range(len(sums)):
                    sums[d] += weight * values[j, d]
            for d in range(len(sums)):
                sums[d] /= total
