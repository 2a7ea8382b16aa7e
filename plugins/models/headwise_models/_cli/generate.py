"""`headwise generate`."""

from dataclasses import asdict
from typing import Any

import click

from headwise import ConfigError
from headwise._internal.services import print_json, printable
from headwise_models._cli.options import (
    chat_options,
    check_media,
    conversation,
    ids_option,
    load_model,
    media_arguments,
    media_options,
    model_options,
    read_prompt,
    setting_option,
)
from headwise_models._models.language import LanguageModel


@click.command("generate")
@model_options
@click.argument("text", required=False)
@click.option("--max-new-tokens", type=click.IntRange(0), default=32, show_default=True, help="The most tokens to add.")
@click.option("--temperature", type=click.FloatRange(0), help="Sample at this temperature.  [default: greedy]")
@click.option("--top-k", type=click.IntRange(1), help="Sample among this many likeliest tokens.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="Sample within this much probability.")
@click.option("--seed", type=click.IntRange(0), help="Make sampling repeatable.")
@click.option("--stop-at-eos/--no-stop-at-eos", default=True, show_default=True, help="Stop at an end-of-text token.")
@setting_option
@ids_option
@chat_options
@media_options
def generate_command(
    model: str, text: str | None, device: str | None, dtype: str, as_json: bool, ids: bool, **options: Any
) -> None:
    """Continue TEXT with MODEL, printing tokens as they come."""
    media = media_arguments({name: options.pop(name) for name in ("image", "audio", "language")})
    given = "" if media and text is None else read_prompt(text, ids)
    prompt = conversation(given, options.pop("chat"), options.pop("system")) or None
    settings = options.pop("settings") or {}
    if taken := [name for name in settings if name in (*options, "prompt", "chat", "image", "audio", "language")]:
        raise ConfigError(f"--setting does not take {taken[0]}, which has an option of its own; see --help")
    options |= settings | media
    loaded = load_model(model, device=device, dtype=dtype)
    if not isinstance(loaded, LanguageModel):
        raise ConfigError(
            f"{loaded.name} is a {loaded.pipeline.task}, so it cannot generate text; try `headwise explain`"
        )
    check_media(loaded, media)
    if as_json:
        print_json(asdict(loaded.generate(prompt, **options)))
        return
    for token in loaded.stream(prompt, **options):
        click.echo(printable(token.text, keep="\n\t"), nl=False)
    click.echo()
