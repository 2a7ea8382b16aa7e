"""What only real GPUs can show of the CuPy backend: DLPack with torch, the current stream, and every further GPU."""

import json
import sys
from collections.abc import Iterator

import cupy
import numpy as np
import torch

import headwise as hw


def _attend(device: str) -> np.ndarray:
    module = hw.MultiHeadAttention(256, 4, causal=True, seed=0, device=device)
    x = hw.asarray(np.random.default_rng(0).normal(size=(2, 1024, 256)), device=device, dtype="float32")
    return hw.to_numpy(module.backward(module(x)))


def stages() -> Iterator[tuple[str, bool]]:
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        tensor = torch.randn(3, 5, dtype=dtype, device="cuda", requires_grad=True).T
        array = hw.asarray(tensor, device="cupy")
        back = hw.asarray(array, device="torch:cuda")
        yield f"{dtype} is shared both ways", tensor.data_ptr() == array.data.ptr == back.data_ptr()
        yield f"{dtype} keeps its values", np.array_equal(hw.to_numpy(array), hw.to_numpy(tensor))
    expected = _attend("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        yield "another stream gives the same gradient", np.array_equal(_attend("cupy"), expected)
    for index in range(1, cupy.cuda.runtime.getDeviceCount()):
        yield f"GPU {index} gives the same gradient", np.allclose(_attend(f"cupy:{index}"), expected, atol=1e-4)


if __name__ == "__main__":
    found = [{"stage": stage, "ok": bool(ok)} for stage, ok in stages()]
    print(json.dumps({"stages": found}))
    sys.exit(0 if all(stage["ok"] for stage in found) else 1)
