"""Gated DeltaNet."""

from headwise._modules.module import Module


class GatedDeltaNet(Module):
    """Not built yet."""
