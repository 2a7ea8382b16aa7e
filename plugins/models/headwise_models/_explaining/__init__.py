"""The one pipeline from a forward pass to relevance, and its results, which are plain data."""
