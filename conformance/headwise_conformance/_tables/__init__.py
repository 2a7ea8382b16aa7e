"""For each kernel, the dimensions and options that real models give it. `table.py` says how to write one."""

from headwise_conformance._tables.attention import Attention
from headwise_conformance._tables.attention_options import AttentionOptions
from headwise_conformance._tables.delta_rule import DeltaRule
from headwise_conformance._tables.layers import Cache, Convolution, Windows
from headwise_conformance._tables.narrow import NarrowLinear
from headwise_conformance._tables.step import Step
from headwise_conformance._tables.tokenwise import Activation, ArrayMethods, Linear, Norm, Rope

TABLES = {
    table.name: table
    for table in (
        Attention(),
        AttentionOptions(),
        DeltaRule(),
        Linear(),
        Norm(),
        Rope(),
        Activation(),
        ArrayMethods(),
        NarrowLinear(),
        Step(),
        Windows(),
        Convolution(),
        Cache(),
    )
}
