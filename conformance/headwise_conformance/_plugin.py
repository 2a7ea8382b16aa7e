"""The entry point that adds `headwise conformance`."""

from typing import TYPE_CHECKING

from headwise.plugins import hookimpl

if TYPE_CHECKING:
    import click


@hookimpl
def headwise_commands() -> "list[click.Command]":
    from headwise_conformance._command import conformance_command

    return [conformance_command]
