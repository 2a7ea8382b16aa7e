"""Turns a recorded step into a table that the compiled kernels run in one call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise.backend import Array, Backend, KernelByKernel, Past, RecordedStep
from headwise_numpy._base import FLOAT32
from headwise_numpy._elementwise import ACTIVATIONS
from headwise_numpy._linear import as_stored
from headwise_numpy._loader import LOADER
from headwise_numpy._namespace import is_bfloat16
from headwise_numpy._threads import ThreadPool


def fits(step: RecordedStep) -> bool:
    """Whether there are compiled kernels for all of it, which can read every weight where it lies."""
    for kernel, output, inputs, options in step.instructions:
        activates = kernel in ("activation", "gated_activation")
        if activates and options[0] not in ACTIVATIONS:
            return False
        if (activates or kernel == "reshape") and not step.weights.keys().isdisjoint(inputs):
            return False
        sizes = {math.prod(step.shapes[number]) for number in (output, *inputs) if number is not None}
        if (activates or kernel == "add") and len(sizes) > 1:
            return False
        if kernel == "linear" and (math.prod(step.shapes[output][:-1]) > 1 or inputs[1] not in step.weights):
            return False
    stored = map(as_stored, step.weights.values())
    return all(kind is not None and array.flags.c_contiguous for array, kind in stored) and bool(LOADER.kernels())


class Program:
    """A `StepRunner`. Every value but the weights has a place of its own in one array."""

    def __init__(self, backend: Backend, pool: ThreadPool, step: RecordedStep) -> None:
        self._in_other_dtypes = KernelByKernel(backend, step)
        self._pool, self._step, self._kernels = pool, step, LOADER.kernels()
        self._codes = self._kernels.program
        self._sizes = [math.prod(shape) for shape in step.shapes]
        room = [0 if n in step.weights else size + -size % self._codes.LANES for n, size in enumerate(self._sizes)]
        self._memory, starts = np.zeros(sum(room), FLOAT32), np.cumsum([0, *room]).tolist()
        self._views = [self._memory[start : start + size] for start, size in zip(starts, self._sizes, strict=False)]
        base = self._memory.ctypes.data
        self._addresses: dict[int | None, int] = {None: 0, **{n: base + 4 * start for n, start in enumerate(starts)}}
        for number, weight in step.weights.items():
            self._addresses[number] = as_stored(weight)[0].ctypes.data
        self._rows: list[list[int]] = []
        self._constants: list[float] = []
        self._pieces = self._needed = 0
        self._unfinished: set[int] = set()  # the addresses that rows write since the last wait
        self._temporaries: list[Array] = []
        self._rounded: dict[int, int] = {}
        for kernel, output, inputs, options in step.instructions:
            inputs = tuple(n if (kernel, i) == ("linear", 1) else self._widened(n) for i, n in enumerate(inputs))
            getattr(self, f"_{kernel}")(output, *inputs, *options)
        self._table = np.array([row + [0] * (self._codes.COLUMNS - len(row)) for row in self._rows], np.int64)
        self._numbers = np.array(self._constants, np.float64)
        self._buffers: list[Array] = []
        self._work = 8 * sum(self._sizes[number] for number in step.weights)

    def __call__(self, inputs: Sequence[Array], pasts: Sequence[Past]) -> Array:
        if inputs[0].dtype != FLOAT32:
            return self._in_other_dtypes(inputs, pasts)
        for number, array in zip(self._step.inputs, inputs, strict=True):
            self._views[number][:] = array.ravel()
        buffers = [buffer for past in pasts for buffer in (past.keys, past.values)]
        if list(map(id, buffers)) != list(map(id, self._buffers)):
            for past in pasts:
                past.keys, past.values = (np.require(b, FLOAT32, ["C", "W"]) for b in (past.keys, past.values))
            self._buffers = [buffer for past in pasts for buffer in (past.keys, past.values)]
            self._places = [(past.keys.ctypes.data, past.values.ctypes.data, past.keys.shape[2]) for past in pasts]
        table = np.array([(*at, past.first, past.stop) for at, past in zip(self._places, pasts, strict=True)], np.int64)
        board, longest = self._pool.board(self._kernels, self._work), 1 + max(past.stop for past in pasts)
        self._codes.run(board, self._table, self._numbers, table, longest)
        return self._views[self._step.output].reshape(self._step.shapes[self._step.output]).copy()

    def _row(self, code: int, out: int, reads: Sequence[Any], *rest: Any, pieces: int = 1, constant: float = 0) -> None:
        target, sources = self._addresses[out], [self._addresses[number] for number in reads]
        if not self._unfinished.isdisjoint(sources):
            self._needed, self._unfinished = self._pieces, set()
        self._unfinished.add(target)
        self._pieces += pieces
        self._rows.append([code, self._pieces, self._needed, target, *sources, *map(int, rest)])
        self._constants.append(constant)

    def _temporary(self, size: int) -> int:
        """The number of a new value."""
        self._temporaries.append(array := np.zeros(size, FLOAT32))
        self._addresses[number := -len(self._temporaries)] = array.ctypes.data
        return number

    def _widened(self, number: Any) -> Any:
        """A value as float32. A 16-bit weight is widened in each step, since it may be written between them."""
        if number not in self._step.weights or not (kind := as_stored(self._step.weights[number])[1]):
            return number
        self._row(self._codes.WIDEN, wide := self._temporary(self._sizes[number]), (number,), self._sizes[number], kind)
        return wide

    def _by_row(self, number: int) -> tuple[int, int]:
        width = self._step.shapes[number][-1]
        return self._sizes[number] // width, width

    def _linear(self, out: int, x: int, weight: int, bias: int | None) -> None:
        (stored, kind), (rows, columns) = as_stored(self._step.weights[weight]), self._step.shapes[weight]
        if is_bfloat16(stored.dtype):
            if x not in self._rounded:
                self._rounded[x] = self._temporary(columns)
                self._row(self._codes.ROUND, self._rounded[x], (x,), columns)
            x = self._rounded[x]
        step = 4 * max(self._kernels.single_token.PIECE // (4 * columns * stored.itemsize), 1)
        self._row(self._codes.LINEAR, out, (x, weight, bias), kind, rows, columns, step, pieces=-(-rows // step))

    def _norm(self, out: int, x: int, weight: int, bias: int | None, eps: float, center: bool) -> None:
        self._row(self._codes.NORM, out, (x, weight, bias), *self._by_row(x), center, constant=eps)

    def _rope(self, out: int, x: int, cos: int, sin: int, interleaved: bool) -> None:
        self._row(self._codes.ROPE, out, (x, cos, sin), *self._by_row(x), self._sizes[cos], interleaved)

    def _add(self, out: int, a: int, b: int) -> None:
        self._row(self._codes.ADD, out, (a, b), self._sizes[out])

    def _shift(self, out: int, x: int, offset: float) -> None:
        self._row(self._codes.ADD, out, (x, None), self._sizes[out], constant=offset)

    def _activation(self, out: int, x: int, kind: str) -> None:
        self._gated_activation(out, x, None, kind)

    def _gated_activation(self, out: int, gate: int, up: int | None, kind: str) -> None:
        self._row(self._codes.ACTIVATION, out, (gate, up), self._sizes[out], ACTIVATIONS[kind])

    def _reshape(self, out: int, x: int, shape: tuple[int, ...]) -> None:
        self._addresses[out], self._views[out] = self._addresses[x], self._views[x]

    def _attend(self, out: int, q: int, k: int, v: int, past: int, scale: float) -> None:
        (heads, width), (kv_heads, value_width) = self._by_row(q), self._by_row(v)
        for which, new in enumerate((k, v)):
            self._row(self._codes.APPEND, out, (new,), past, which, *self._by_row(new))
        self._needed, self._unfinished = self._pieces, set()
        self._row(
            self._codes.ATTEND, out, (q,), past, heads // kv_heads, width, value_width, pieces=heads, constant=scale
        )
