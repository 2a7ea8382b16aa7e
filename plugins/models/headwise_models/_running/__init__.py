"""Forward passes of a pipeline, in batches that fit in memory."""
