"""Where a checkpoint's files come from, and how its config and tensors are read."""
