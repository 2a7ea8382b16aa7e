"""The NumPy backend of headwise. Use it with `device="numpy"`."""
