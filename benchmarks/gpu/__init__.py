"""Conformance, the diff and benchmarks on a GPU, from an uninstalled checkout. See docs/reference/gpu.md."""
