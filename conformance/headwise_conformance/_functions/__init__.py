"""One attention function, with no backend, as something that the attention tables can run."""
