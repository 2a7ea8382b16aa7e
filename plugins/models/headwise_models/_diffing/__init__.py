"""What `headwise.diff` needs to run a model, and to hold it against transformers."""
