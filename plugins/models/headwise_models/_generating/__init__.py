"""Chooses new tokens from logits."""
