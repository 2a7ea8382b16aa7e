"""Attention through torch's fused kernels.

SDPA falls back to a quadratic formula without a word, so operands are first put in the form that the fused kernels
take, and torch is asked whether its flash or memory-efficient kernel will run. That form is the one that a GPU demands,
on every device. A call that needs a mask is cut into bands of queries, so that no mask is ever Lq x Lk.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.backends import cuda
from torch.nn import functional

from headwise import StateError
from headwise.backend import AttentionCall, AttentionSignals, TiledBackend
from headwise_torch import _matmul
from headwise_torch._modes import strict_on

_ALIGNMENT = 16  # bytes: CUDA's kernels load that many at once
_MAX_BLOCKS = 65_535  # along a CUDA grid's second and third axes, which the kernels give to samples and heads


class _Band(NamedTuple):
    rows: slice
    keys: slice
    causal: bool = False
    mask: Tensor | None = None
    fully_masked: Tensor | None = (
        None  # the rows that see no key. `mask` shows them every key, and their results are dropped
    )


class _Graph(NamedTuple):
    """One fused autograd node and its three leaves."""

    band: _Band
    out: Tensor
    leaves: tuple[Tensor, ...]


class Saved(NamedTuple):
    graph: _Graph | None  # None if the call ran in several bands or widened, and is then run again on the way back


class _NoFusedKernelError(Exception):
    pass


def forward(backend: TiledBackend, call: AttentionCall, keep: bool) -> tuple[Tensor, Saved] | None:
    """The output and what `backward` needs, or None if no fused kernel is right for this call."""
    if any(unpack_dual(x).tangent is not None for x in (call.q, call.k, call.v)):  # type: ignore[no-untyped-call]
        raise StateError("attention has no forward-mode derivative; use its backward pass")  # `_run` would drop it
    # The fused backward rebuilds weights from a log-sum-exp, which loses a row whose bias is -1e9 throughout.
    if call.bias is not None or call.scale <= 0:
        return None
    if runs_in_float32(call):
        found = forward(backend, _widened(call), False)
        return None if found is None else (found[0].to(call.q.dtype), Saved(None))
    if _runs_on_cpu(call) and not _is_finite(call):
        return None
    try:
        if (whole := _whole(call)) is not None:
            node = _run(call, whole, keep)
            return node.out.detach(), Saved(node)
        out, graph = call.q.new_zeros((*call.q.shape[:3], call.v.shape[3])), None
        keep = keep and call.q.shape[2] <= backend.tile_rows  # the masks of several bands would add up to Lq x Lk
        for band in _bands(backend, call):
            graph = _run(call, band, keep)
            out[:, :, band.rows] = _zero_masked_rows(graph.out.detach(), band)
        return out, Saved(graph if keep else None)
    except _NoFusedKernelError:
        return None


def backward(backend: TiledBackend, grad: Tensor, call: AttentionCall, saved: Saved) -> AttentionSignals:
    if runs_in_float32(call):
        wide, whole = _widened(call), _whole(call)
        signals = backward(backend, grad.float(), wide, Saved(None if whole is None else _run(wide, whole, True)))
        return AttentionSignals(*(x.to(grad.dtype) for x in (signals.q, signals.k, signals.v)))
    if saved.graph is not None and saved.graph.leaves[1].shape == call.k.shape:
        found = _gradients(saved.graph, _zero_masked_rows(grad, saved.graph.band))
        return AttentionSignals(*(x.to(grad.dtype) for x in found))
    d_q = torch.zeros_like(call.q, dtype=grad.dtype)
    d_k, d_v = (torch.zeros_like(backend.widen(x)) for x in (call.k, call.v))
    for band in _bands(backend, call):
        rows = _zero_masked_rows(grad[:, :, band.rows], band)
        d_q[:, :, band.rows], band_k, band_v = _gradients(_run(call, band, True), rows)
        d_k[:, :, band.keys] += band_k
        d_v[:, :, band.keys] += band_v
    return AttentionSignals(d_q, d_k.to(grad.dtype), d_v.to(grad.dtype))


def runs_in_float32(call: AttentionCall) -> bool:
    """The CPU's 16-bit kernel is slow without the instructions, and too rough for a rule that divides by the output."""
    is_fast = call.q.dtype == torch.bfloat16 and _matmul.cpu_has_bfloat16()
    return call.q.element_size() < 4 and _runs_on_cpu(call) and (call.precise_output or not is_fast)


def _runs_on_cpu(call: AttentionCall) -> bool:
    return bool(call.q.is_cpu)


def _widened(call: AttentionCall) -> AttentionCall:
    return replace(call, q=call.q.float(), k=call.k.float(), v=call.v.float())


def _is_finite(call: AttentionCall) -> bool:
    """The CPU kernel can turn NaN scores into zeros. A GPU's shows them, and to look would be to wait for it."""
    return math.isfinite((call.q.sum() + call.k.sum()).item())


def _whole(call: AttentionCall) -> _Band | None:
    """The call as one band with no mask, if it can be. SDPA's own `is_causal` aligns the first query and key."""
    seen, query_count, key_count = call.visibility, call.q.shape[2], call.k.shape[2]
    if not seen.is_banded or seen.ahead is not None or (seen.window is not None and seen.window < key_count):
        return None
    if seen.causal and query_count not in (1, key_count):
        return None
    return _Band(slice(None), slice(None), seen.causal and query_count > 1)


def _bands(backend: TiledBackend, call: AttentionCall) -> Iterator[_Band]:
    query_count, key_count = call.q.shape[2], call.k.shape[2]
    for start in range(0, query_count, backend.tile_rows):
        rows = range(start, min(start + backend.tile_rows, query_count))
        if keys := call.visibility.key_range(rows, query_count, key_count):
            mask, fully_masked = call.visibility.tile(backend, rows, keys, key_count - query_count), None
            if mask is not None:
                fully_masked = ~mask.any(-1, keepdim=True)
                mask = (mask | fully_masked).expand(*mask.shape[:2], len(rows), len(keys)).contiguous()
            yield _Band(slice(rows.start, rows.stop), slice(keys.start, keys.stop), False, mask, fully_masked)


def _zero_masked_rows(rows: Tensor, band: _Band) -> Tensor:
    """What a kernel gives for a row with no key is its own affair: zeros, the mean of the values, or NaN."""
    return rows if band.fully_masked is None else rows.masked_fill(band.fully_masked, 0.0)


def _run(call: AttentionCall, band: _Band, keep: bool) -> _Graph:
    operands = (call.q[:, :, band.rows], call.k[:, :, band.keys], call.v[:, :, band.keys])
    if not keep:
        return _Graph(band, _fused(*operands, band, call.scale), ())
    with torch.inference_mode(False), torch.enable_grad():
        leaves = tuple((x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in operands)
        return _Graph(band, _fused(leaves[0], leaves[1], leaves[2], band, call.scale), leaves)


def _gradients(graph: _Graph, grad: Tensor) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        return torch.autograd.grad(graph.out, graph.leaves, _packed(grad.to(graph.out.dtype)), retain_graph=True)


def _fused(q: Tensor, k: Tensor, v: Tensor, band: _Band, scale: float) -> Tensor:
    value_width = v.shape[3]
    width = max(q.shape[3], value_width)
    width += -width % 8  # the kernels want one width, and a multiple of 8
    q, k, v = (_packed(x if x.shape[3] == width else functional.pad(x, (0, width - x.shape[3]))) for x in (q, k, v))
    if not _has_kernel(q, k, v, band):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))  # some cannot share heads
        if not _has_kernel(q, k, v, band):
            raise _NoFusedKernelError
    with strict_on(q.device.type):  # which leaves out cuDNN's kernel
        out = functional.scaled_dot_product_attention(
            q, k, v, band.mask, is_causal=band.causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out if width == value_width else out[..., :value_width]


def _has_kernel(q: Tensor, k: Tensor, v: Tensor, band: _Band) -> bool:
    if q.device.type == "cpu":
        return bool(cuda.flash_sdp_enabled())  # type: ignore[no-untyped-call]  # this switch covers the CPU too
    if q.device.type != "cuda" or max(q.shape[:2]) > _MAX_BLOCKS:
        return False
    params = cuda.SDPAParams(q, k, v, band.mask, 0.0, band.causal, q.shape[1] != k.shape[1])
    return cuda.can_use_flash_attention(params) or cuda.can_use_efficient_attention(params)


def _packed(x: Tensor) -> Tensor:
    """With contiguous rows that each start at an aligned address. `contiguous` promises neither."""
    offsets = (x.data_ptr(), *(step * x.element_size() for step in x.stride()[:3]))
    if x.stride(3) == 1 and not any(offset % _ALIGNMENT for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)
