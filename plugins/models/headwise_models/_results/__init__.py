"""Results, which are plain data, and the one codec that stores them."""
