"""For each kernel, the dimensions and options that real models give it. `table.py` says how to write one."""

from headwise_conformance._tables.attention import Attention
from headwise_conformance._tables.delta_rule import DeltaRule
from headwise_conformance._tables.tokenwise import Activation, ArrayMethods, Linear, Norm, Rope

TABLES = {
    table.name: table for table in (Attention(), DeltaRule(), Linear(), Norm(), Rope(), Activation(), ArrayMethods())
}
