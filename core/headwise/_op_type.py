"""The kinds of module."""

from enum import Enum


class OpType(Enum):
    """The kind of work that a module does. The set is closed."""

    LINEAR = "linear"
    CONV = "conv"
    ACTIVATION = "activation"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    NORMALIZATION = "normalization"
    POOLING = "pooling"
    EMBEDDING = "embedding"
    COMPOSITE = "composite"
    RECURRENT = "recurrent"
    ATTENTION = "attention"
