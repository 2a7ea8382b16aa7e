"""Processors: from what a user gives to the segments that a model reads."""
