"""The observers that list, read and edit stages, and collect their relevance. Every engine uses the same ones."""
