"""Finds the stage at which two backends part. docs/diff.md describes it."""
