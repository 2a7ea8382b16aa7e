"""One file for each family: its network, and where a checkpoint keeps each parameter."""
