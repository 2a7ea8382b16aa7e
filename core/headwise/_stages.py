"""What is known of a named step of a forward pass. Modules declare it all, so nothing has to parse a name."""

from enum import StrEnum
from typing import NamedTuple, TypeAlias

Axes: TypeAlias = tuple[str, ...]


class Role(StrEnum):
    """What a stage is to its model. docs/reference/stages.md lists who reads each."""

    EMBEDDING = "embedding"
    POSITIONS = "positions"
    QUERIES = "queries"
    KEYS = "keys"
    VALUES = "values"
    HEADS = "heads"
    ATTENTION_OUTPUT = "attention output"
    MLP_UNITS = "mlp units"
    MLP_OUTPUT = "mlp output"
    BLOCK_OUTPUT = "block output"
    APPLIED = "applied"
    OTHER = "other"


class Stage(NamedTuple):
    """Attributes:
    name: dotted, such as "layers.3.attention.context". It is empty for a step that only rearranges.
    layer: the index of the block that it is in, if any.
    axes: a name for each axis, such as ("batch", "heads", "tokens", "width"); empty if they are not declared.
    source: the index of the network's input whose tokens it runs over.
    """

    name: str = ""
    role: Role = Role.OTHER
    layer: int | None = None
    axes: Axes = ()
    source: int = 0
