"""`load`: it chooses an engine, and builds a pipeline from a checkpoint or an object."""
