"""The classes that `load` returns. Their methods only call functions of a pipeline."""
