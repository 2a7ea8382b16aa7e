"""Finds the stage at which two backends part. docs/guides/diff.md describes it."""
