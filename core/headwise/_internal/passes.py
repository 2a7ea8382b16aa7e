"""For the tools that run a module's passes themselves."""

from typing import Any

from headwise._lrp import ATTENTION_RULES, LRPConfig
from headwise._modules.module import Module, accepts_keyword
from headwise._record import Record
from headwise._replay import Stepper
from headwise.backend import Array

__all__ = [
    "ATTENTION_RULES",
    "Record",
    "Stepper",
    "accepts_keyword",
    "check_rule",
    "forget",
    "record",
]


def record(module: Module, x: Array, **options: Any) -> tuple[Array, Record]:
    """Run `module` as its `forward` does, and return the call's record too, which later calls leave alone."""
    return module._record_call(x, options)


def forget(module: Module) -> None:
    """Drop the records and caches in `module`, after its parameters have been changed from outside."""
    for _, part in module.named_modules():
        part._forget()


def check_rule(module: Module, config: LRPConfig) -> None:
    """Raise `UnsupportedRuleError`, naming the part to blame, unless `module` has the config's rule."""
    module._check_rule(config)
