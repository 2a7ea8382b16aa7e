"""`headwise diff`."""

import click


@click.command("diff")
def diff_command() -> None:
    raise NotImplementedError
