"""The NumPy backend."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from headwise import Backend, get_backend
from headwise.backend import Array, ReferenceBackend, TiledBackend
from headwise_numpy import _elementwise
from headwise_numpy._threads import Workers

_T = TypeVar("_T")
_CHUNK = 1 << 16  # elements of each array in one job: a handful of such chunks fit in a core's cache
_THREADED_ROWS = 128  # from here on a product is split among our own threads


class _Formulas(ReferenceBackend):
    """The plain formulas, for the jobs that run them on one chunk."""

    def erf(self, x: Array) -> Array:
        from scipy.special import erf  # slow to import, and few models need it

        return erf(x)


_FORMULAS = _Formulas()


class NumpyBackend(TiledBackend, _Formulas):
    """Works in place, in pieces that fit the cache, and spreads the pieces over threads."""

    name = "numpy"

    def __init__(self) -> None:
        self._workers = Workers()

    def __reduce__(self) -> tuple[Callable[[str], Backend], tuple[str]]:
        return get_backend, ("numpy",)  # a module that is sent to another process uses that one's threads

    def worker_count(self) -> int:
        return self._workers.count()

    def run_jobs(self, work: Callable[[_T], None], jobs: Sequence[_T]) -> None:
        self._workers.run(work, jobs)

    def fill_where(self, array: Array, where: Array, value: float) -> None:
        np.copyto(array, value, where=where)

    def widen(self, array: Array) -> Array:
        return array  # there are no 16-bit dtypes here

    # Linear

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        y = self._product(x, weight.T)
        if bias is not None:
            y += bias
        return y

    def linear_backward(self, grad: Array, weight: Array) -> Array:
        return self._product(grad, weight)

    def _product(self, x: Array, matrix: Array) -> Array:
        """BLAS's own threads spin for a while after a product, and would hold up ours in the next kernel."""
        rows = x.reshape(-1, x.shape[-1])
        if 1 < len(rows) < _THREADED_ROWS and matrix.flags.f_contiguous:
            # With few rows, packing the weight is most of the work, and BLAS does that twice as fast in this order.
            y = np.ascontiguousarray((matrix.T @ rows.T).T)
        elif len(rows) < _THREADED_ROWS or rows.size * matrix.shape[1] < 1 << 24:
            y = rows @ matrix
        else:
            y, step = np.empty((len(rows), matrix.shape[1]), x.dtype), -(-len(rows) // self.worker_count())

            def work(start: int) -> None:
                np.matmul(rows[start : start + step], matrix, out=y[start : start + step])

            self.run_jobs(work, range(0, len(rows), step))
        return y.reshape(*x.shape[:-1], -1)

    # Norms and RoPE

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        if center:
            x = x - x.mean(axis=-1, keepdims=True)
        inverse_std = (np.vecdot(x, x)[..., None] / x.shape[-1] + eps) ** -0.5
        y = x * inverse_std
        y *= weight
        if bias is not None:
            y += bias
        return y, inverse_std

    def norm_modified_backward(self, grad: Array, weight: Array, inverse_std: Array, center: bool) -> Array:
        d_x = grad * weight
        if center:
            d_x -= d_x.mean(axis=-1, keepdims=True)
        d_x *= inverse_std
        return d_x

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        return _elementwise.rope(x, cos, sin, interleaved)

    # Activations

    def activation(self, x: Array, kind: str) -> Array:
        return self._in_chunks(lambda x, out: np.copyto(out, _FORMULAS.activation(x, kind)), 1, x)[0]

    def activation_backward(self, grad: Array, x: Array, kind: str, modified: bool) -> Array:
        def kernel(grad: Array, x: Array, out: Array) -> None:
            out[...] = _FORMULAS.activation_backward(grad, x, kind, modified)

        return self._in_chunks(kernel, 1, grad, x)[0]

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        if kind != "silu":
            return super().gated_activation(gate, up, kind)
        return self._in_chunks(_elementwise.silu_gate, 1, gate, up)[0]

    def gated_activation_backward(
        self, grad: Array, gate: Array, up: Array, kind: str, modified: bool
    ) -> tuple[Array, Array]:
        if kind != "silu" or not modified:
            return super().gated_activation_backward(grad, gate, up, kind, modified)
        d_gate, d_up = self._in_chunks(_elementwise.silu_gate_modified_backward, 2, grad, gate, up)
        return d_gate, d_up

    def _in_chunks(self, kernel: Callable[..., None], count: int, *inputs: Array) -> list[Array]:
        """Call `kernel(*inputs, *outputs)` on matching pieces of arrays of one shape, and return `count` outputs."""
        outputs = [np.empty(inputs[0].shape, inputs[0].dtype) for _ in range(count)]
        if inputs[0].size <= _CHUNK:
            kernel(*inputs, *outputs)
        else:
            flat = [array.reshape(-1) for array in (*inputs, *outputs)]
            self.run_jobs(lambda at: kernel(*(a[at : at + _CHUNK] for a in flat)), range(0, inputs[0].size, _CHUNK))
        return outputs
