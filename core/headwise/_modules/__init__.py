"""The modules: parameters, validation and wiring, written once for every backend."""
