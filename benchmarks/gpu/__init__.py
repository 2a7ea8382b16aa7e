"""Conformance, the diff and the benchmarks on a GPU, from a checkout that need not be installed."""
