"""Latent attention."""

from headwise._modules.module import Module


class MLA(Module):
    """Not built yet."""


class EGMLA(Module):
    """Not built yet."""
