"""Heads: from a model's outputs to the number that is explained."""
