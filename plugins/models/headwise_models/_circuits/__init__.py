"""Circuits: which parts of a language model carry the difference between clean prompts and corrupt ones."""
