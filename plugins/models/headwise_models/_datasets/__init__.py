"""Many prompts: reading them from a file, sharing them among ranks, and keeping their results."""
