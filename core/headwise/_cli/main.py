"""The `headwise` command: our own sub-commands and those of plugins."""

import io
import sys
import warnings
from typing import Any

import click

from headwise import __version__
from headwise._cli.devices import devices_command
from headwise._cli.diff import diff_command
from headwise._cli.output import printable
from headwise._errors import HeadwiseError
from headwise._registry import registry


class _BadInput(click.ClickException):
    exit_code = 2


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (HeadwiseError, MemoryError) as error:
            lines = (str(error) or "out of memory").splitlines()
            raise _BadInput("\n".join(map(printable, lines))) from error


def build() -> click.Group:
    group = _Group(
        "headwise",
        help="Run, explain and check attention on any backend.\n\nExit status: 0 fine, 1 a check failed, 2 bad input.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (*registry().collect("headwise_commands", click.Command), devices_command, diff_command):
        group.add_command(command)
    return click.version_option(__version__)(group)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    build()(prog_name="headwise")
