"""Every program that the backend can compile: a file under kernels/, and the constants that are defined ahead of it."""

import re
from importlib.resources import files
from typing import NamedTuple

THREADS = 256  # in every block of every kernel
TARGETS = ("QUERY", "KEY", "VALUE")
MMA_WIDTHS = (64, 128)

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Program(NamedTuple):
    """Attributes:
    real: the dtype of its arithmetic. A float32 program also reads and writes both 16-bit dtypes.
    target: for a reverse kernel of attention, the operand whose signal it computes.
    narrow, width: for tensor cores, the operands' dtype and the widest head.
    options: for attention's tiles, whether it takes a soft cap, sinks and last keys. Other calls pay no registers.
    """

    file: str
    real: str = "float32"
    target: str | None = None
    narrow: str | None = None
    width: int | None = None
    options: bool = False

    @property
    def name(self) -> str:
        return "-".join(str(part).lower() for part in self[:-1] if part is not None) + "-options" * self.options

    @property
    def needs_tensor_cores(self) -> bool:
        return self.narrow is not None

    def source(self) -> str:
        """One text, headers included: CuPy's disk cache would not notice a change to a file that is only named."""
        lines = [f"using Real = {'double' if self.real == 'float64' else 'float'};", f"#define THREADS {THREADS}"]
        if self.file in ("attention_forward", "attention_backward"):
            lines.append(f"#define OPTIONS {str(self.options).lower()}")
        if self.target is not None:
            lines.append(f"#define TARGET {self.target}")
        if self.narrow is not None:
            lines += [f"#define BRAIN {str(self.narrow == 'bfloat16').lower()}", f"#define WIDTH {self.width}"]
        return "\n".join([*lines, _expand(f"{self.file}.cu", set())])


def _expand(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = (files("headwise_cupy") / "kernels" / name).read_text(encoding="utf-8").replace("#pragma once", "")

    def included(match: re.Match[str]) -> str:
        next_line = text.count("\n", 0, match.end()) + 2
        return f'{_expand(match[1], seen)}\n#line {next_line} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(included, text)}'


def _catalogue() -> tuple[Program, ...]:
    programs = []
    for real in ("float32", "float64"):
        for file in ("activation", "norm", "rope", "delta_rule"):
            programs.append(Program(file, real))
        programs += [Program(f"attention_{part}", real) for part in ("decode", "signal")]
        for options in (False, True):
            programs.append(Program("attention_forward", real, options=options))
            programs += [Program("attention_backward", real, target, options=options) for target in TARGETS]
    for narrow in ("float16", "bfloat16"):
        for width in MMA_WIDTHS:
            programs.append(Program("mma_forward", "float32", None, narrow, width))
            programs += [Program("mma_backward", "float32", target, narrow, width) for target in TARGETS]
    return tuple(programs)


PROGRAMS = _catalogue()
