"""The entry point: the model families, and the commands that use them."""

from importlib import import_module
from typing import TYPE_CHECKING

from headwise.plugins import hookimpl

if TYPE_CHECKING:
    from collections.abc import Callable

    import click

    from headwise_models import Family

_FAMILIES = (
    "gpt2",
    "gpt_neox",
    "llama",
    "deepseek",
    "qwen3_5",
    "gemma",
    "t5",
    "bart",
    "bert",
    "modernbert",
    "vit",
    "swin",
)


@hookimpl
def headwise_model_families() -> "list[Family]":
    return [family for name in _FAMILIES for family in import_module(f"headwise_models._families.{name}").FAMILIES]


@hookimpl
def headwise_commands() -> "list[click.Command]":
    from headwise_models._cli.circuit import circuit_command
    from headwise_models._cli.cite import cite_command
    from headwise_models._cli.evaluate import evaluate_command
    from headwise_models._cli.explain import explain_command
    from headwise_models._cli.generate import generate_command
    from headwise_models._cli.report import report_command

    return [circuit_command, cite_command, evaluate_command, explain_command, generate_command, report_command]


@hookimpl
def headwise_diff_adapters() -> "list[Callable[..., object]]":
    from headwise_models._diffing.adapter import adapt

    return [adapt]


@hookimpl
def headwise_diff_peers() -> "list[Callable[..., object]]":
    from headwise_models._diffing.peer import as_peer

    return [as_peer]
