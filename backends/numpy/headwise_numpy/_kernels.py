"""The kernels of the NumPy backend, apart from attention and the delta rule."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from headwise.backend import Array, NarrowWeight, ReferenceBackend
from headwise_numpy import _buffers, _elementwise
from headwise_numpy._fused_attention import FusedAttention
from headwise_numpy._fused_delta import FusedDeltaRule
from headwise_numpy._loops import MOST_LANES, loops
from headwise_numpy._products import Matrix, product
from headwise_numpy._threads import Workers

_T = TypeVar("_T")
_CHUNK = 1 << 16  # elements of each array in one job: a handful of such chunks fit in a core's cache
_COMPILED_GATES = ("silu", "gelu", "gelu_tanh")  # as `_compiled.gates` numbers them
_THREADED_ROWS = 128  # from here on a product is split among our own threads


class _Formulas(ReferenceBackend):
    """The plain formulas, for the jobs that run them on one chunk."""

    def erf(self, x: Array) -> Array:
        from scipy.special import erf  # slow to import, and few models need it

        return erf(x)


_FORMULAS = _Formulas()


class Kernels(FusedAttention, FusedDeltaRule, _Formulas):
    """Works in place, in pieces that fit the cache, and spreads the pieces over threads."""

    _least_compiled_gate, _least_compiled_tokens, _least_compiled_weights = 1 << 19, 384, 1 << 17

    def __init__(self) -> None:
        self._workers = Workers()

    def worker_count(self) -> int:
        return self._workers.count()

    def run_jobs(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        self._workers.run(work, jobs)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        np.copyto(array, value, where=where)

    def widen(self, array: Array) -> Array:
        return array.widened() if isinstance(array, NarrowWeight) else array  # modules have no 16-bit dtypes here

    # Linear

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if isinstance(weight, NarrowWeight) and x.dtype == np.float32:
            return product(self._workers, _rows(x), Matrix.of(weight, True), bias).reshape(*x.shape[:-1], -1)
        return self._product(x, self.widen(weight).T, bias)

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        if isinstance(weight, NarrowWeight) and grad.dtype == np.float32:
            return product(self._workers, _rows(grad), Matrix.of(weight), None).reshape(*grad.shape[:-1], -1)
        return self._product(grad, self.widen(weight), None)

    def _product(self, x: Array, matrix: Array, bias: Array | None) -> Array:
        """BLAS's own threads spin for a while after a product, and would hold up ours in the next kernel."""
        rows = _rows(x)
        if self._compiles_product(rows, matrix):
            return product(self._workers, rows, Matrix.of(matrix), bias).reshape(*x.shape[:-1], -1)
        if 1 < len(rows) < _THREADED_ROWS and matrix.flags.f_contiguous:
            # With few rows, packing the weight is most of the work, and BLAS does that twice as fast in this order.
            y = np.ascontiguousarray((matrix.T @ rows.T).T)
        elif len(rows) < _THREADED_ROWS or rows.size * matrix.shape[1] < 1 << 24:
            y = rows @ matrix
        else:
            y, step = _buffers.empty((len(rows), matrix.shape[1]), x.dtype), -(-len(rows) // self.worker_count())

            def work(start: int) -> None:
                np.matmul(rows[start : start + step], matrix, out=y[start : start + step])

            self.run_jobs(work, range(0, len(rows), step))
        if bias is not None:
            y += bias
        return y.reshape(*x.shape[:-1], -1)

    def _compiles_product(self, rows: Array, matrix: Array) -> bool:
        return (
            len(rows) >= self._least_compiled_tokens
            and matrix.size >= self._least_compiled_weights
            and len(matrix) == rows.shape[1]
            and _float32_rows(rows, matrix.T if matrix.flags.f_contiguous else matrix)
        )

    # Norms and RoPE

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        if self._compiles_norm(x, weight):
            y, inverse_std = _buffers.empty(x.shape, np.float32), np.empty((*x.shape[:-1], 1), np.float32)
            loops("norms").norm(_rows(x), weight, eps, center, _rows(y), inverse_std.ravel())
        else:
            if center:
                x = x - x.mean(axis=-1, keepdims=True)
            inverse_std = (np.vecdot(x, x)[..., None] / x.shape[-1] + eps) ** -0.5
            y = np.multiply(x, inverse_std, out=_buffers.empty_like(x))
            y *= weight
        if bias is not None:
            y += bias
        return y, inverse_std

    def norm_modified_backward(self, grad: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        by_row = inverse_std.shape[:-1] == grad.shape[:-1]
        if by_row and self._compiles_norm(grad, weight) and _float32_rows(inverse_std.ravel()):
            d_x = _buffers.empty(grad.shape, np.float32)
            loops("norms").modified_backward(_rows(grad), weight, inverse_std.ravel(), center, _rows(d_x))
            return d_x
        d_x = np.multiply(grad, weight, out=_buffers.empty_like(grad))
        if center:
            d_x -= d_x.mean(axis=-1, keepdims=True)
        d_x *= inverse_std
        return d_x

    def _compiles_norm(self, x: Array, weight: Array) -> bool:
        large = x.size >= max(self._least_compiled_weights, self._least_compiled_tokens * x.shape[-1])
        return large and x.flags.c_contiguous and weight.shape == x.shape[-1:] and _float32_rows(x, weight)

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        out, pairs = _buffers.empty_like(x), cos.shape[-1]
        large = x.ndim == 4 and x.shape[0] * x.shape[2] >= self._least_compiled_tokens
        if large and not interleaved and pairs % MOST_LANES == 0 and _float32_rows(x, cos, sin, out):
            loops("rope").rope(x, *(np.broadcast_to(table, (*x.shape[:3], pairs)) for table in (cos, sin)), out)
        else:
            _elementwise.rope(x, cos, sin, interleaved, out)
        if 2 * pairs < x.shape[-1]:
            out[..., 2 * pairs :] = x[..., 2 * pairs :]
        return out

    # Activations

    def activation(self, x: Array, kind: str) -> Array:
        if self._compiles_gate(kind, x):
            return self._gate("scaled", kind, 1, x, x)[0]
        return self._in_chunks(lambda x, out: np.copyto(out, _FORMULAS.activation(x, kind)), 1, x)[0]

    def activation_backward(self, grad: Array, x: Array, kind: str, modified: bool) -> Array:
        if modified and self._compiles_gate(kind, grad, x):
            return self._gate("scaled", kind, 1, grad, x)[0]

        def kernel(grad: Array, x: Array, out: Array) -> None:
            out[...] = _FORMULAS.activation_backward(grad, x, kind, modified)

        return self._in_chunks(kernel, 1, grad, x)[0]

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        if self._compiles_gate(kind, gate, up):
            return self._gate("gated", kind, 1, gate, up)[0]
        if kind == "silu":
            return self._in_chunks(_elementwise.silu_gate, 1, gate, up)[0]
        return super().gated_activation(gate, up, kind)

    def gated_activation_backward(
        self, grad: Array, gate: Array, up: Array, kind: str, modified: bool
    ) -> tuple[Array, Array]:
        if modified and self._compiles_gate(kind, grad, gate, up):
            d_gate, d_up = self._gate("gated_modified_backward", kind, 2, grad, gate, up)
        elif modified and kind == "silu":
            d_gate, d_up = self._in_chunks(_elementwise.silu_gate_modified_backward, 2, grad, gate, up)
        else:
            d_gate, d_up = super().gated_activation_backward(grad, gate, up, kind, modified)
        return d_gate, d_up

    def _compiles_gate(self, kind: str, *inputs: Array) -> bool:
        large = inputs[0].size >= max(self._least_compiled_gate, 1) and not inputs[0].size % MOST_LANES
        return large and kind in _COMPILED_GATES and _float32_rows(*inputs)

    def _gate(self, name: str, kind: str, count: int, *inputs: Array) -> list[Array]:
        gates = loops("gates")

        def kernel(*pieces: Array) -> None:
            rows = (np.ascontiguousarray(piece).reshape(-1, gates.WIDTH) for piece in pieces)
            getattr(gates, name)(_COMPILED_GATES.index(kind), *rows)

        return self._in_chunks(kernel, count, *inputs)

    def _in_chunks(self, kernel: Callable[..., None], count: int, *inputs: Array) -> list[Array]:
        """Call `kernel(*inputs, *outputs)` on matching pieces of arrays of one shape, and return `count` outputs."""
        outputs = [_buffers.empty(inputs[0].shape, inputs[0].dtype) for _ in range(count)]
        if inputs[0].size <= _CHUNK:
            kernel(*inputs, *outputs)
        else:
            flat = [array.reshape(-1) for array in (*inputs, *outputs)]
            self.run_jobs(lambda at: kernel(*(a[at : at + _CHUNK] for a in flat)), range(0, inputs[0].size, _CHUNK))
        return outputs


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _float32_rows(*arrays: Array) -> bool:
    """Whether compiled loops can read vectors along the last axis of each."""
    return all(a.dtype == np.float32 and a.strides[-1] == 4 and a.flags.aligned for a in arrays)
