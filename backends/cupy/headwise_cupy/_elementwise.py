"""Launches the kernels of the norms, RoPE and the activations."""

from headwise.backend import Array
from headwise_cupy._gpu import Gpu, blocks_for, rows_of
from headwise_cupy._programs import THREADS, Program

_KINDS = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "erf")  # `Kind` in activation.cu


class FusedElementwise(Gpu):
    # Norms. The weight's gradient is a sum over rows, which is left to CuPy.

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        y, inverse_std = self._empty(x.shape, x.dtype), self._empty((*x.shape[:-1], 1), self._real(x))
        self._over_rows("norm_forward", y, x, weight, bias, float(eps), bool(center), y, inverse_std)
        return y, inverse_std

    def norm_backward(self, grad: Array, x: Array | None, weight: Array, inverse_std: Array, center: bool) -> Array:
        d_x = self._empty(grad.shape, grad.dtype)
        self._over_rows("norm_backward", d_x, grad, x, weight, inverse_std, bool(center), d_x)
        return d_x

    def norm_modified_backward(self, grad: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        return self.norm_backward(grad, None, weight, inverse_std, center)

    def _over_rows(self, kernel: str, result: Array, *arguments: object) -> None:
        lanes = min(1 << ((result.shape[-1] - 1) // 8).bit_length(), THREADS)  # two quads each, in a narrow row
        self._run("norm", kernel, blocks_for(rows_of(result), THREADS // lanes), result, lanes, *arguments)

    # RoPE

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        return self._turn(x, cos, sin, interleaved, 1.0)

    def rope_backward(self, grad: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        return self._turn(grad, cos, sin, interleaved, -1.0)

    def _turn(self, x: Array, cos: Array, sin: Array, interleaved: bool, direction: float) -> Array:
        y = self._empty(x.shape, x.dtype)
        if x.ndim > 4:  # axes are about to be merged, so none may broadcast
            cos, sin = (self.xp.broadcast_to(table, (*x.shape[:-1], cos.shape[-1])) for table in (cos, sin))
        blocks = blocks_for(rows_of(x) * blocks_for(x.shape[-1], 2), THREADS)
        self._run("rope", "rope", blocks, y, x, cos, sin, bool(interleaved), direction, y)
        return y

    # Activations

    def erf(self, x: Array) -> Array:
        return self.activation(x, "erf")

    def activation(self, x: Array, kind: str) -> Array:
        y = self._empty(x.shape, x.dtype)
        self._over_quads("activation_forward", y, kind, x, None, y)
        return y

    def activation_backward(self, grad: Array, x: Array, kind: str, modified: bool) -> Array:
        d_x = self._empty(x.shape, grad.dtype)
        self._over_quads("activation_backward", d_x, kind, grad, x, None, bool(modified), d_x, None)
        return d_x

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        y = self._empty(up.shape, up.dtype)
        self._over_quads("activation_forward", y, kind, gate, up, y)
        return y

    def gated_activation_backward(
        self, grad: Array, gate: Array, up: Array, kind: str, modified: bool
    ) -> tuple[Array, Array]:
        d_gate, d_up = self._empty(up.shape, grad.dtype), self._empty(up.shape, grad.dtype)
        self._over_quads("activation_backward", d_up, kind, grad, gate, up, bool(modified), d_gate, d_up)
        return d_gate, d_up

    def _over_quads(self, kernel: str, result: Array, kind: str, *arguments: object) -> None:
        quads = rows_of(result) * blocks_for(result.shape[-1] if result.ndim else 1, 4)
        self._run("activation", kernel, blocks_for(quads, THREADS), result, _KINDS.index(kind), *arguments)

    def _run(self, file: str, kernel: str, blocks: int, result: Array, *arguments: Array) -> None:
        """Leading axes past four are merged. That can copy an operand, but not a result, which is contiguous."""
        if result.ndim > 4:
            arguments = tuple(a.reshape(-1, *a.shape[-3:]) if getattr(a, "ndim", 0) > 4 else a for a in arguments)
        self._launch(Program(file, self._real(result)), kernel, blocks, *arguments)
