"""Faults with 16-bit weights, and in a whole decoding step."""

from dataclasses import replace

import numpy as np

from headwise.backend import KernelByKernel, NarrowWeight, ReferenceBackend
from wrong_backends import wrong


class TakingNarrow(ReferenceBackend):
    narrow_dtypes = ("bfloat16", "float16")

    def widen(self, array):
        return self.widened(array) if isinstance(array, NarrowWeight) else super().widen(array)

    def widened(self, weight):
        return weight.widened()


@wrong("sizes", "kernel.narrow_linear/*float16+values.far")
class SubnormalWeightsFlushedToZero(TakingNarrow):
    narrow_dtypes = ("float16",)

    def widened(self, weight):
        return np.where(weight.bits & 0x7C00, weight.widened(), np.float32(0))


@wrong("sizes", "kernel.narrow_linear/*outputs.129280")
class NarrowBackwardStopsAt65536Rows(TakingNarrow):
    narrow_dtypes = ("bfloat16",)

    def linear_backward(self, grad, weight):
        if isinstance(weight, NarrowWeight):
            grad, weight = grad[..., : 2**16], weight[: 2**16]
        return super().linear_backward(grad, weight)


@wrong("calls", "in_place/kernel.step")
class ProgramKeptByItsShapes(ReferenceBackend):
    def __init__(self):
        self.programs = {}

    def replay(self, step, steps):
        return self.programs.setdefault(tuple(step.shapes), KernelByKernel(self, step))


@wrong("sizes", "kernel.step/*model.4096")
class StepPacksItsWideWeights(ReferenceBackend):
    def replay(self, step, steps):
        packed = {number: w.copy() if max(w.shape) >= 4096 else w for number, w in step.weights.items()}
        return KernelByKernel(self, replace(step, weights=packed))


@wrong("sizes", "kernel.step/*window.yes")
class StepReadsFromTheStartOfTheBuffer(ReferenceBackend):
    def replay(self, step, steps):
        runner = KernelByKernel(self, step)
        return lambda inputs, pasts: runner(inputs, [replace(past, first=0) for past in pasts])


@wrong("sizes", "kernel.step/*past.4097")
class StepReturnsItsOwnMemory(ReferenceBackend):
    def replay(self, step, steps):
        runner, out = KernelByKernel(self, step), np.empty(step.shapes[step.output], np.float32)
        return lambda inputs, pasts: np.positive(runner(inputs, pasts), out=out)
