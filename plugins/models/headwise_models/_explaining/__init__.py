"""Explanations, as functions of a pipeline."""
