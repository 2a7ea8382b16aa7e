"""Attention as plain functions of arrays. `vjp` gives each of them both reverse passes."""

from headwise.functional._attention import attention
from headwise.functional._delta_rule import gated_delta_rule
from headwise.functional._vjp import Pullback, vjp
from headwise.functional._windowed import windowed_attention

__all__ = ["Pullback", "attention", "gated_delta_rule", "vjp", "windowed_attention"]
