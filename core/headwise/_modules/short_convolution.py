"""The causal convolution in front of a recurrent layer."""

import numpy as np

from headwise._devices import Device
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.module import Module
from headwise._modules.padding import Padding
from headwise._op_type import OpType
from headwise._ops.convolution import ConvolutionOp, ReorderOp
from headwise._ops.layout import concat
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array


class ShortConvolution(Module):
    """Mixes each channel over a token and the `size - 1` real tokens before it. `weight[:, -1]` is on the token."""

    op_type = OpType.CONV

    def __init__(self, channels: int, size: int, *, seed: Seed, init: str, device: Device, dtype: str) -> None:
        super().__init__(device=device, dtype=dtype)
        self.channels, self.size = channels, size
        # Each channel is a layer of its own, with `size` inputs and one output.
        rows = Initializer(self, seed, init).weight(channels, size)
        if init == "xavier":
            rows.data = rows.data * ((channels + size) / (1 + size)) ** 0.5
        self.weight = rows

    def wire(
        self,
        tape: Tape,
        x: Value,
        *,
        padding: Padding | None = None,
        history: Array | None = None,
        kept: list[Array] | None = None,
    ) -> Value:
        """x is (N, L, channels). `history` holds the inputs before it, (N, size - 1, channels).

        The history for the next call is appended to `kept`.
        """
        backend, (batch, length, _) = tape.backend, x.shape
        if history is None:
            history = backend.zeros((batch, self.size - 1, self.channels), x.data.dtype)
        x = concat(tape, 1, Value(history), x)
        if padding is not None:  # pads go to the front, so that real tokens are neighbours
            real = np.pad(padding.real, ((0, 0), (self.size - 1, 0)), constant_values=True)
            x = tape.apply(None, ReorderOp(np.argsort(real, axis=1, kind="stable")), x)
        if kept is not None:
            kept.append(backend.copy(x.data[:, length:, :]))
        y = tape.apply("", ConvolutionOp(), x, tape.parameter(self.weight))
        if padding is None:
            return y
        return tape.apply(None, ReorderOp(np.argsort(np.argsort(padding.real, axis=1, kind="stable"), axis=1)), y)
