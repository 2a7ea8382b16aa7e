"""Shifted windows."""

from headwise._modules.module import Module


class ShiftedWindowAttention(Module):
    """Not built yet."""
