"""The NumPy backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from headwise import Backend, get_backend
from headwise.backend import Array, AttentionCall, KernelByKernel, NarrowWeight, RecordedStep, StepRunner
from headwise_numpy import _program
from headwise_numpy._decoding import Step
from headwise_numpy._kernels import Kernels
from headwise_numpy._loops import MOST_LANES

_LEAST_STEPS = 16  # a shorter generation is not worth compiling for
_LEAST_WEIGHTS = 1 << 16
_MOST_KEYS = 1024  # beyond it, threads that share the heads are faster
_FLOAT32 = np.dtype(np.float32)
_current_step: ContextVar[Step | None] = ContextVar("headwise_numpy_step", default=None)


class NumpyBackend(Kernels):
    """In a step of a long generation, float32 work on one token goes to kernels made for it."""

    name = "numpy"
    attention_options = Kernels.attention_options  # a call with one is no decoding step
    narrow_dtypes = ("bfloat16", "float16")

    def __reduce__(self) -> tuple[Callable[[str], Backend], tuple[str]]:
        return get_backend, ("numpy",)  # a module that is sent to another process uses that one's threads

    def guard(self) -> AbstractContextManager[object]:
        return super().guard() if _current_step.get() else self._workers.within_cores()

    @contextmanager
    def decoding(self, steps: int) -> Iterator[None]:
        with self._workers.within_cores(), Step(self._workers, steps >= _LEAST_STEPS) as step:
            token = _current_step.set(step)
            try:
                yield
            finally:
                _current_step.reset(token)

    def replay(self, step: RecordedStep, steps: int) -> StepRunner:
        """A subclass may have kernels of its own, which a compiled step would pass by."""
        worth_it = steps >= _LEAST_STEPS or any(isinstance(weight, NarrowWeight) for weight in step.weights.values())
        compiles = worth_it and type(self) is NumpyBackend and _program.fits(step)
        return _program.Program(self._workers, step) if compiles else KernelByKernel(self, step)

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if isinstance(weight, NarrowWeight):
            step = _current_step.get() if x.dtype == _FLOAT32 else None
        else:
            step = _step_for(x, weight) if weight.size >= _LEAST_WEIGHTS and weight.flags.c_contiguous else None
        if step and x.size == weight.shape[1]:
            return step.linear(x, weight, bias)
        return super().linear(x, weight, bias)

    def norm(self, x: Array, weight: Array, bias: Array | None, eps: float, center: bool) -> tuple[Array, Array]:
        if not center and bias is None and weight.shape == (x.size,) and (step := _step_for(x, weight)):
            return step.rms_norm(x, weight, eps)
        return super().norm(x, weight, bias, eps, center)

    def rope(self, x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
        one_token = x.ndim == 4 and x.shape[0] == x.shape[2] == 1 and cos.ndim == 2
        if one_token and (step := _step_for(x, cos, sin)):
            return step.rope(x, cos, sin, interleaved)
        return super().rope(x, cos, sin, interleaved)

    def gated_activation(self, gate: Array, up: Array, kind: str) -> Array:
        if kind == "silu" and gate.size % MOST_LANES == 0 and (step := _step_for(gate, up)):
            return step.silu_gate(gate, up)
        return super().gated_activation(gate, up, kind)

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        step = _step_for(call.q, call.k, call.v)
        if step and call.is_decoding_step and len(call.q) == 1 and call.k.shape[2] <= _MOST_KEYS:
            return step.attention(call), None
        return super().attention(call, keep)


def _step_for(*arrays: Array) -> Step | None:
    """The step of a long generation that is under way, if its loops can read these arrays."""
    step = _current_step.get()
    if step is None or not step.long:
        return None
    for array in arrays:
        if array.dtype != _FLOAT32 or not array.flags.aligned:
            return None
    return step
