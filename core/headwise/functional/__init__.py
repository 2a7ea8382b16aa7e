"""Attention as plain functions of arrays. `vjp` gives each of them both reverse passes."""

from headwise.functional._attention import attention
from headwise.functional._vjp import Pullback, vjp

__all__ = ["Pullback", "attention", "vjp"]
