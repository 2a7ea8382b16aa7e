"""For each kernel, the dimensions and options that real models give it. `table.py` says how to write one."""

from headwise_conformance._subjects import Arrays, Hosts, Run, Subject
from headwise_conformance._tables.attention import Attention
from headwise_conformance._tables.attention_options import AttentionOptions
from headwise_conformance._tables.delta_rule import DeltaRule
from headwise_conformance._tables.layers import Cache, Convolution, Windows
from headwise_conformance._tables.linear import FusedLinear, Linear, NarrowLinear
from headwise_conformance._tables.step import Step
from headwise_conformance._tables.tokenwise import Activation, ArrayMethods, Norm, Rope
from headwise_conformance._trial import Side, Trial

_MAIN = (Attention(), AttentionOptions(), DeltaRule(), Linear(), Norm(), Rope(), Activation(), ArrayMethods())
_OTHERS = (FusedLinear(), NarrowLinear(), Step(), Windows(), Convolution(), Cache())
TABLES = {table.name: table for table in (*_MAIN, *_OTHERS)}
KERNELS = tuple(dict.fromkeys(kernel for table in TABLES.values() for kernel in table.kernels))


class Kernel(Subject):
    """A row of a table under a name of its own, as a subject of the generic checks."""

    def __init__(self, name: str, table: str, row: str) -> None:
        self.name, self.table, self._row = f"kernel.{name}", table, TABLES[table].row(row)
        self.size, self.wide = TABLES[table].size(self._row), TABLES[table].wide(self._row)

    def draw(self, trial: Trial) -> Hosts:
        return TABLES[self.table].draw(self._row, trial)

    def start(self, side: Side, arrays: Arrays) -> Run:
        return TABLES[self.table].start(self._row, side, arrays)
