"""The primitives: each a forward formula with its hand-written rule for every reverse pass."""
