"""The matmuls of a linear layer, each in the form that is fastest on its device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEW_ROWS = range(4, 97)
_MIN_WEIGHTS = 1 << 16  # below that, a matmul's form does not show in its time


@cache
def cpu_has_bfloat16() -> bool:
    """Whether torch has fast bfloat16 kernels for this CPU."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())  # type: ignore[no-untyped-call]


@cache
def prefers_onednn() -> bool:
    """On AMD's processors, MKL leaves AVX-512 unused, and oneDNN does not."""
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", "") and torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS:
        rows = x.numel() // x.shape[-1]
        if rows >= _FEW_ROWS.stop and prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]
        if rows in _FEW_ROWS and torch.backends.mkl.is_available():  # type: ignore[no-untyped-call]
            columns = x.reshape(rows, -1).T  # with few rows, MKL is 1.5 times as fast with the weight on the left
            y = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
            return y.T.contiguous().view(*x.shape[:-1], -1)
    if bias is not None:
        x, bias = x.contiguous(), bias.contiguous()  # else it rounds before adding the bias
    return functional.linear(x, weight, bias)


def linear_backward(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight`, in grad's dtype. A float32 signal is rounded to a bfloat16 weight; float16 lacks the range."""
    if weight.dtype != torch.bfloat16:
        return linear(grad, weight.to(grad.dtype).T, None)
    rows = grad.reshape(-1, grad.shape[-1])
    if grad.is_cpu and not cpu_has_bfloat16():  # torch's own loop is ten times as fast on a signal laid out by columns
        rounded = rows.new_empty(rows.shape[::-1], dtype=weight.dtype).T.copy_(rows)
    else:
        rounded = rows.to(weight.dtype)
    return (rounded @ weight).to(grad.dtype).view(*grad.shape[:-1], -1)
