"""`python -m benchmarks.gpu.measure DEVICE TOKENS` prints one line of JSON for each measurement on a device.

The work is causal attention in bfloat16, with 16 heads of 128.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise.backend import Array, AttentionCall, Visibility
from headwise.backend._formulas.attention import DenseAttention

HEADS, WIDTH = 16, 128
LONGER = (4, 16)  # times the usual length
_ROUNDS, _ROUND_SECONDS = 5, 0.05

Work = Callable[[], Sequence[Array]]


class Operands:
    """The same numbers on every device."""

    def __init__(self, backend: hw.Backend, tokens: int) -> None:
        host = np.random.default_rng(0).standard_normal((4, 1, HEADS, tokens, WIDTH), np.float32)
        self.backend = backend
        *self.qkv, self.grad = (hw.asarray(x, device=backend, dtype="bfloat16") for x in host)

    def forward(self, qkv: Sequence[Array]) -> tuple[Array, Any]:
        return hw.functional.vjp(hw.functional.attention, *qkv, causal=True, device=self.backend)

    def seed(self, out: Array, grad: Array) -> Array:
        """Relevance in proportion to the output, which keeps the rule's division well conditioned."""
        return self.backend.widen(out) * self.backend.widen(grad)

    def dense(self) -> DenseAttention:
        return DenseAttention(self.backend, AttentionCall(*self.qkv, WIDTH**-0.5, Visibility(causal=True)))


def both_ways(x: Operands) -> Work:
    return lambda: x.forward(x.qkv)[1].backward(x.grad)


def backward(x: Operands) -> Work:
    return partial(x.forward(x.qkv)[1].backward, x.grad)


def relevance(x: Operands) -> Work:
    out, pull = x.forward(x.qkv)
    return partial(pull.propagate_relevance, x.seed(out, x.grad))


def sdpa(x: Operands) -> Work:
    import torch

    leaves = [each.detach().requires_grad_() for each in x.qkv]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return lambda: torch.autograd.grad(attend(*leaves), leaves, x.grad)


def dense_both_ways(x: Operands) -> Work:
    def work() -> Sequence[Array]:
        dense = x.dense()
        dense.output()
        return dense.backward(x.grad, False)[:3]

    return work


def dense_relevance(x: Operands) -> Work:
    dense = x.dense()  # its weights are kept from the forward pass, and not timed
    out = dense.output()
    seed = x.seed(out, x.grad)
    return lambda: dense.relevance(seed, out, hw.LRPConfig().epsilon, False)[:3]


def timed(make: Callable[[Operands], Work], x: Operands) -> dict[str, Any]:
    """The median time of a call, and a sample of its results by which to tell that two contenders agree."""
    work = make(x)

    def seconds(calls: int) -> float:
        x.backend.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        x.backend.synchronize()
        return (time.perf_counter() - started) / calls

    step = max(x.grad.shape[2] // 16, 1)
    answer = [hw.to_numpy(result[0, -1, ::step, :16]).ravel().tolist() for result in work()]  # this also compiles
    calls = max(round(_ROUND_SECONDS / seconds(1)), 1)
    return {"seconds": statistics.median(seconds(calls) for _ in range(_ROUNDS)), "answer": answer}


def long_relevance(times: int, x: Operands) -> dict[str, Any]:
    """One forward and exact relevance on the operands repeated, and how much CuPy's pool grew by, inputs included."""
    import cupy

    pool, xp = cupy.get_default_memory_pool(), x.backend.xp
    pool.free_all_blocks()
    before, started = pool.total_bytes(), time.perf_counter()
    *qkv, grad = (xp.concat([each] * times, axis=2) for each in (*x.qkv, x.grad))
    out, pull = x.forward(qkv)
    results = pull.propagate_relevance(x.seed(out, grad))
    x.backend.synchronize()
    found = {"seconds": time.perf_counter() - started, "bytes": pool.total_bytes() - before}
    if not all(bool(xp.all(xp.isfinite(result))) for result in results):
        raise ArithmeticError("the relevance is not finite")
    return found


def measurements(device: str, tokens: int) -> Iterator[dict[str, Any]]:
    x = Operands(hw.get_backend(device), tokens)
    peers = (sdpa, dense_relevance) if device.startswith("torch") else (dense_both_ways,) if device == "cupy" else ()
    jobs = {make.__name__: partial(timed, make) for make in (both_ways, backward, relevance, *peers)}
    if device.startswith("cupy"):
        jobs |= {f"relevance_x{times}": partial(long_relevance, times) for times in LONGER}
    for name, job in jobs.items():
        try:
            yield {"name": name, **job(x)}
        except Exception as error:  # a dense peer may not fit where ours does
            yield {"name": name, "error": f"{type(error).__name__}: {error}".partition("\n")[0]}


if __name__ == "__main__":
    for measurement in measurements(sys.argv[1], int(sys.argv[2])):
        print(json.dumps(measurement), flush=True)
