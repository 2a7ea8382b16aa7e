"""The NumPy backend."""

from collections.abc import Callable

from headwise import Backend, get_backend
from headwise.backend import KernelByKernel, RecordedStep, StepRunner
from headwise_numpy import _program
from headwise_numpy._attention import AttentionKernels
from headwise_numpy._delta_rule import DeltaRuleKernels
from headwise_numpy._elementwise import ElementwiseKernels
from headwise_numpy._linear import LinearKernels


class NumpyBackend(LinearKernels, ElementwiseKernels, AttentionKernels, DeltaRuleKernels):
    """Float32 work of any size runs in compiled kernels, on one pool of threads."""

    name = "numpy"
    narrow_dtypes = ("bfloat16", "float16")

    def __reduce__(self) -> tuple[Callable[[str], Backend], tuple[str]]:
        return get_backend, ("numpy",)  # a module that is sent to another process uses that one's threads

    def replay(self, step: RecordedStep, steps: int) -> StepRunner:
        """A subclass may have kernels of its own, which a compiled step would pass by."""
        compiles = type(self) is NumpyBackend and _program.fits(step)
        return _program.Program(self, self._pool, step) if compiles else KernelByKernel(self, step)
