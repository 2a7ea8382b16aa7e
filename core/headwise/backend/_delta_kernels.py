"""The kernels of the gated delta rule."""

from headwise.backend._arrays import ArrayLibrary


class DeltaRuleKernels(ArrayLibrary):
    pass
