"""The `headwise` command: our own sub-commands and those of plugins."""

import io
import sys
import warnings
from typing import Any

import click

from headwise import __version__, _start_up
from headwise._cli.devices import devices_command
from headwise._cli.diff import diff_command
from headwise._cli.output import printable
from headwise._errors import HeadwiseError
from headwise._registry import registry

_READER_LEFT = 141  # a shell's status for SIGPIPE. Click would give 1, which here means that a check failed


class _BadInput(click.ClickException):
    exit_code = 2


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            _start_up.finish()
            return super().invoke(ctx)
        except (HeadwiseError, MemoryError) as error:
            lines = (str(error) or "out of memory").splitlines()
            raise _BadInput("\n".join(map(printable, lines))) from error
        except click.ClickException as error:  # a usage error may quote a name, or an argument
            vars(error)["message"] = printable(error.message, keep="\n\t")
            raise
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(_start_up.INTERRUPTED)
        except OSError as error:  # such as a full disk under standard output
            sys.stdout = io.StringIO()  # or else Python would flush it at exit, and fail again
            if isinstance(error, BrokenPipeError):
                ctx.exit(_READER_LEFT)
            raise _BadInput(printable(str(error))) from error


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
