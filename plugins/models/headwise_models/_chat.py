"""A checkpoint's own chat template. It is a stranger's program, so it runs in jinja2's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

from headwise_models._errors import CheckpointError, ModelNotFoundError, PromptError
from headwise_models._source import Source

Messages: TypeAlias = Sequence[Mapping[str, str]]


class ChatTemplate:
    """Nothing is fetched or compiled before the first conversation."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def render(self, messages: Messages, most_characters: int) -> str:
        """The text up to the assistant's reply. If the last message is the assistant's, the reply starts with it.

        Rendering stops soon after `most_characters`, so that a template cannot fill the memory with its output.
        """
        turns = [_checked(index, message) for index, message in enumerate(messages)]
        opening = turns.pop()["content"] if len(turns) > 1 and turns[-1]["role"] == "assistant" else ""
        template, text = self._compiled, ""
        try:
            for piece in template.generate(messages=turns, tools=None, documents=None, add_generation_prompt=True):
                text += piece
                if len(text) > most_characters:
                    break
        except PromptError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise CheckpointError(f"the chat template of {self._source.name} failed: {error}") from error
        return text + opening

    @cached_property
    def _compiled(self) -> Any:
        from jinja2 import TemplateError
        from jinja2.ext import Extension
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        class GenerationTag(Extension):
            """`{% generation %}` marks what to train on, and changes no text."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        settings = self._source.json("tokenizer_config.json") or {}
        program = self._program(settings.get("chat_template"))
        names: dict[str, str | Callable[..., str]] = {"raise_exception": _refuse, "strftime_now": _now}
        for key, token in ((self._source.json("special_tokens_map.json") or {}) | settings).items():
            text = token.get("content") if isinstance(token, dict) else token
            if key.endswith("_token") and isinstance(text, str):
                names[key] = text
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json  # jinja2's own escapes for HTML and sorts keys
        try:
            return sandbox.from_string(program, globals=names)
        except (TemplateError, RecursionError) as error:
            raise CheckpointError(f"the chat template of {self._source.name} cannot be read: {error}") from error

    def _program(self, inline: object) -> str:
        """chat_template.jinja, or else what tokenizer_config.json holds: a template, or a list of named ones."""
        try:
            if (path := self._source.file("chat_template.jinja")) is not None:
                return path.read_text(encoding="utf-8-sig")
        except ModelNotFoundError:
            if inline is None:  # offline, a cache cannot always say that a file does not exist
                raise
        except (OSError, ValueError) as error:
            raise CheckpointError(f"chat_template.jinja of {self._source.name} cannot be read: {error}") from error
        if isinstance(inline, list):
            named = {str(one.get("name")): one.get("template") for one in inline if isinstance(one, dict)}
            inline = named.get("default")
        if not isinstance(inline, str) or not inline:
            raise PromptError(
                f"{self._source.name} has no chat template; give a plain prompt, or use an instruction-tuned checkpoint"
            )
        return inline


def _checked(index: int, message: object) -> dict[str, str]:
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise PromptError(f"message {index} must be a dict with text under 'role' and 'content', got {message!r:.200}")
    return dict(message)


def _refuse(reason: object) -> NoReturn:
    raise PromptError(f"the chat template refuses these messages: {reason}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
