"""The arguments that the model commands share."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from headwise._cli.output import device_option, json_option
from headwise_models._errors import PromptError

_F = TypeVar("_F", bound=Callable[..., Any])
_MOST_INPUT_BYTES = 1 << 24


def model_options(command: _F) -> _F:
    """MODEL, --device, --dtype and --json."""
    dtype = click.option("--dtype", default="float32", show_default=True, help="float32, float64, float16 or bfloat16.")
    return click.argument("model")(device_option(dtype(json_option(command))))


ids_option = click.option("--ids", is_flag=True, help="TEXT and any target are token ids, such as '464 412 733'.")


def read_prompt(text: str | None, ids: bool) -> str | list[int]:
    """TEXT, or standard input if that is "-", or is absent while input is piped."""
    if text is None and sys.stdin.isatty():
        raise PromptError("there is no prompt: give TEXT, or pipe it in")
    if text is None or text == "-":
        data = sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)
        if len(data) > _MOST_INPUT_BYTES:
            raise PromptError(f"standard input is longer than the limit of {_MOST_INPUT_BYTES >> 20} MiB")
        try:
            text = data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise PromptError(f"standard input must be UTF-8: {error}") from None
    if not text:
        raise PromptError("the prompt is empty")
    return [parse_id(word) for word in text.strip("[] ").replace(",", " ").split()] if ids else text


def parse_id(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise PromptError(f"--ids takes whole numbers, got {word!r}") from None
