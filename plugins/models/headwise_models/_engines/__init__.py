"""Engines: what runs a model. `base` is the seam, and `native` runs our own networks on a tape."""
