"""The entry point that adds `headwise conformance`."""
