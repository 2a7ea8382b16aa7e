"""`headwise devices`."""

from dataclasses import asdict

import click

from headwise._cli.output import json_option, print_json, print_table, printable
from headwise._devices import devices


@click.command("devices")
@json_option
def devices_command(as_json: bool) -> None:
    """List the backends, and say why any cannot run here."""
    records = devices()
    if as_json:
        print_json([asdict(record) for record in records])
        return
    print_table(
        ("device", "available", "version", "dtypes"),
        ((r.name, "yes" if r.available else "no", r.version or "", ", ".join(r.dtypes)) for r in records),
    )
    for record in records:
        if record.reason:  # outside the table, so that an install command is not wrapped
            click.echo(f"\n{printable(record.name)}: {printable(record.reason)}")
