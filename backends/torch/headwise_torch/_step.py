"""A recorded decoding step in as few torch calls as may be: with one token, a call costs more than its arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from headwise.backend import Array, KernelByKernel, Past

_MIN_SPLIT_SIZE = 1 << 16  # weights: fewer do not repay the extra calls


class TorchStep(KernelByKernel):
    """For float32 on the CPU."""

    def __call__(self, inputs: Sequence[Array], pasts: Sequence[Past]) -> Array:
        self._rotations: dict[tuple[int, int, bool], Tensor] = {}
        with torch.inference_mode():  # which spares each call the bookkeeping of autograd
            result = super().__call__(inputs, pasts)
        return result.clone()

    add, reshape = staticmethod(torch.add), staticmethod(torch.reshape)  # type: ignore[assignment]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As a batch of matmuls, one for each thread: on AMD's processors, MKL gives a single one only one core."""
        (rows, width), parts = weight.shape, torch.get_num_threads()
        if parts == 1 or weight.numel() < _MIN_SPLIT_SIZE or x.numel() != width or not weight.is_contiguous():
            return functional.linear(x, weight, bias)
        shared = rows - rows % parts
        y = torch.bmm(
            weight[:shared].view(parts, rows // parts, width), x.reshape(1, 1, width).mT.expand(parts, width, 1)
        )
        if shared < rows:
            y = torch.cat([y.view(-1), weight[shared:] @ x.reshape(-1)])
        y = y.view(*x.shape[:-1], rows)
        return y if bias is None else y.add_(bias)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
        if center:
            return torch.layer_norm(x, weight.shape, weight, bias, eps)
        if bias is not None or x.numel() != len(weight):
            return super().norm(x, weight, bias, eps, center)  # type: ignore[no-any-return]
        flat = x.view(-1)
        return (x * weight).mul_((torch.dot(flat, flat).item() / len(weight) + eps) ** -0.5)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """As a matmul with the step's rotation, which every layer shares."""
        if (key := (id(cos), x.shape[-1], interleaved)) not in self._rotations:
            self._rotations[key] = self.backend.rope(torch.eye(x.shape[-1], dtype=x.dtype), cos, sin, interleaved)
        return x @ self._rotations[key]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, index: int, scale: float) -> Tensor:
        """The query heads of a group are the rows of one matmul, so the cache is read once for each group."""
        past = self.pasts[index]
        past.keys.narrow(2, past.stop, 1).copy_(k)
        past.values.narrow(2, past.stop, 1).copy_(v)
        keys, values = (buffer[0, :, past.first : past.stop + 1] for buffer in (past.keys, past.values))
        scores = torch.bmm(q.view(k.shape[1], -1, q.shape[3]), keys.mT).mul_(scale)
        return torch.bmm(scores.softmax(-1), values).view(*q.shape[:3], -1)
