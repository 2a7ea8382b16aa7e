"""The arguments that the model commands share."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from headwise import ConfigError, FileError, MissingFileError
from headwise._internal.services import device_option, json_option
from headwise_models._datasets.prompt_file import parse_ids
from headwise_models._errors import PromptError
from headwise_models._loading.load import load
from headwise_models._models.by_task import AnyModel
from headwise_models._processors.text import Prompt
from headwise_models._vision.images import open_image

_F = TypeVar("_F", bound=Callable[..., Any])
_MOST_INPUT_BYTES = 1 << 24
_WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}


def model_options(command: _F) -> _F:
    """MODEL, --device, --dtype and --json, and those that only `load_model` sees, such as --base and --engine."""
    kept = partial(click.option, metavar="NAME", expose_value=False, callback=_keep_for_loading)
    base = kept("--base", help="What an adapter is merged into, in place of the model that it names.")
    tokenizer = kept("--tokenizer", help="A hub name or folder whose tokenizer takes the place of MODEL's.")
    engine = kept("--engine", help="native or transformers.  [default: native where it can follow the model]")
    trust = kept("--trust-remote-code", is_flag=True, help="Let the transformers engine run the checkpoint's own code.")
    dtype = click.option("--dtype", help="float32, float64, float16 or bfloat16.  [default: float32]")
    return click.argument("model")(device_option(dtype(base(tokenizer(engine(trust(json_option(command))))))))


def _keep_for_loading(context: click.Context, option: click.Parameter, value: str | None) -> None:
    context.meta.setdefault(__name__, {})[option.name] = value


def load_model(model: str, *, device: str | None, dtype: str) -> AnyModel:
    loaded: AnyModel = load(model, device=device, dtype=dtype, **click.get_current_context().meta.get(__name__, {}))
    return loaded


ids_option = click.option(
    "--ids", is_flag=True, help="TEXT, and any target or answer, are token ids, such as '464 412 733'."
)


def _named_values(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, Any] | None:
    """NAME=VALUE pairs. A value is JSON where it can be, with true, false and none in any letter case, or else text."""
    values = {}
    for pair in given:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise ConfigError(f"{option.opts[0]} takes NAME=VALUE, got {pair!r}")
        try:
            value = json.loads(_WORDS.get(text.strip().lower(), text))
        except (ValueError, RecursionError) as error:
            if text.lstrip().startswith(("[", "{")):
                raise ConfigError(f'{option.opts[0]} {name} is not valid JSON ({error}); put a text in ""') from None
            value = text
        values[name.strip()] = value
    return values or None


_named_option = partial(click.option, multiple=True, metavar="NAME=VALUE", callback=_named_values)
template_option = _named_option(
    "--template-arg", "template_args", help="Such as enable_thinking=false. Repeatable; it implies --chat."
)
setting_option = _named_option(
    "--setting", "settings", help="In place of the checkpoint's, such as repetition_penalty=1.2. Repeatable."
)


def chat_options(command: _F) -> _F:
    """--chat, --system and --template-arg."""
    chat = click.option("--chat", is_flag=True, help="Put TEXT into the model's chat template, as a user's message.")
    system = click.option("--system", help="A system message to go before it. It implies --chat.")
    return chat(system(template_option(command)))


def media_options(command: _F) -> _F:
    """--image, --audio and --language."""
    image = click.option("--image", metavar="FILE", help="An image, with TEXT or in its place.")
    audio = click.option("--audio", metavar="FILE", help="A sound in WAV, FLAC, Ogg or MP3, in place of TEXT.")
    language = click.option("--language", help="That of --audio, such as en.  [default: the model detects it]")
    return image(audio(language(command)))


def media_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those three, for the model. A file that cannot be read is refused before a model is loaded."""
    if given["audio"] is None:
        refuse("needs --audio", "language")
    elif not _real(given["audio"]).is_file():
        raise MissingFileError(f"the sound {given['audio']} does not exist")
    found = {name: given[name] for name in ("image", "audio", "language") if given[name] is not None}
    return found | {"image": open_image(found["image"])} if "image" in found else found


def check_media(model: AnyModel, media: Mapping[str, Any]) -> None:
    if unread := [name for name in media if name not in model.pipeline.arguments]:
        raise ConfigError(f"--{unread[0]} does not go with {model.name}, which reads no {unread[0]}")


def refuse(reason: str, *names: str) -> None:
    """Stop if the running command was given any of the parameters `names`. `reason` follows its spelling."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and context.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE:
            spelling = parameter.opts[0] if isinstance(parameter, click.Option) else parameter.human_readable_name
            raise ConfigError(f"{spelling} {reason}")


def check_outputs(outputs: Mapping[str, str | None], inputs: Mapping[str, str | None] = {}) -> None:
    """Refuse, before the work, a file that cannot be written or that another option names. Keys are options."""
    taken = {_real(path): option for option, path in inputs.items() if path is not None}
    for option, path in outputs.items():
        if path is None:
            continue
        target = _real(path)
        if taken.setdefault(target, option) != option:
            raise FileError(f"{option} and {taken[target]} name the same file, {path}")
        try:
            if path.endswith("/") or (target.exists() and not target.is_file()):
                raise OSError(f"{option} needs the name of a file, and this is a folder or a device")
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # pathlib's own raise on an unknown "~user"


def read_prompt(text: str | None, ids: bool) -> str | list[int]:
    """TEXT, or standard input if that is "-", or is absent while input is piped."""
    if (text in (None, "-") and sys.stdin is None) or (text is None and sys.stdin.isatty()):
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
    return read_ids(text) if ids else text


def conversation(prompt: str | list[int], chat: bool, system: str | None) -> Prompt:
    """The prompt as messages, if --chat or --system asks for that."""
    if not chat and system is None:
        return prompt
    if not isinstance(prompt, str):
        raise ConfigError(f"{'--chat' if chat else '--system'} needs a text, and does not go with --ids")
    return [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": prompt}]


def read_ids(text: str) -> list[int]:
    if (ids := parse_ids(text)) is None:
        raise PromptError(f"--ids takes whole numbers, got {text!r:.200}")
    return ids


def read_id(text: str) -> int:
    if len(ids := read_ids(text)) != 1:
        raise PromptError(f"a target or a contrast is one id, got {text!r:.200}")
    return ids[0]
