"""`headwise evaluate`."""

import click


@click.command("evaluate")
def evaluate_command() -> None:
    raise NotImplementedError
