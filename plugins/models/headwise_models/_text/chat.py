"""A checkpoint's own chat template: from messages to the text of a prompt."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any, TypeAlias

from headwise import ConfigError
from headwise.checks import switches
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError, ModelNotFoundError, PromptError
from headwise_models._text import template_process
from headwise_models._text.tokenizer import Tokenizer

Messages: TypeAlias = Sequence[Mapping[str, str]]
TemplateArgs: TypeAlias = Mapping[str, Any] | None

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_SWITCHES = ("add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
_MARK = "THE_REPLY_GOES_ON_HERE "  # its space is lost if the template trims a message
_OWN_CHARACTERS, _GROWTH = 1 << 20, 8  # a template may write so many, and so many times what it is given


class ChatTemplate:
    """Nothing is read before the first conversation."""

    def __init__(self, source: Source, tokenizer: Tokenizer | None) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._programs: dict[str, str | None] = {}
        source.fetch_for_later(_FILES["default"])

    @property
    def exists(self) -> bool:
        """Also true if the hub could not be asked for it, so that a chat says so."""
        return _FILES["default"] in self._source.unasked or bool(self._programs.get("default") or self._read("default"))

    def render(self, messages: Messages, most_characters: int, arguments: TemplateArgs = None) -> str:
        """The text up to the assistant's reply. If the last message is the assistant's, the reply starts with it.

        A text of more than `most_characters` is cut off just past them.
        """
        turns, names = [_checked(index, message) for index, message in enumerate(messages)], _plain(arguments)
        program = self._program(names.get("tools") is not None)
        if unread := [name for name in names if name not in _SWITCHES and not re.search(rf"\b{name}\b", program)]:
            warnings.warn(f"the chat template of {self._source.name} does not read {', '.join(unread)}", stacklevel=2)
        if len(said := "".join(turn["content"] for turn in turns)) > most_characters:
            return said
        opens = names.get("add_generation_prompt")
        goes_on = names.pop("continue_final_message", turns[-1]["role"] == "assistant" and not opens)
        if goes_on and opens:
            raise ConfigError("template_args has both continue_final_message and add_generation_prompt; give one")
        self._check_control_tokens(program, [turns, names], names.pop("sanitize_control_tokens", None))
        opening = turns[-1]["content"]
        if goes_on:
            turns[-1]["content"] += _MARK
        roles = {} if self._tokenizer is None else self._tokenizer.special_tokens_map
        defaults = {**roles, "tools": None, "documents": None, "add_generation_prompt": not goes_on}
        text = self._run(program, {**defaults, **names, "messages": turns}, most_characters)
        if not goes_on or len(text) > most_characters:
            return text
        before, mark, after = text.rpartition(_MARK.strip())
        if not mark or opening.strip() not in before:
            raise PromptError("the chat template drops or rewrites the last message, so a reply cannot go on from it")
        return before if after.startswith(" ") else before.rstrip()

    def _run(self, program: str, names: Mapping[str, Any], most_characters: int) -> str:
        most = _OWN_CHARACTERS + _GROWTH * len(json.dumps(names))
        outcome, text = template_process.run_template(program, names, min(most, most_characters))
        if outcome == "text" and len(text) <= most:
            return text
        if outcome == "refused":
            raise PromptError(f"the chat template refuses these messages: {text}")
        faults = {
            "text": f"was stopped at its limit of {most:,} characters",
            "time": f"was stopped at its time limit of {template_process.MOST_SECONDS:g} seconds",
            "memory": f"was stopped at its memory limit of {template_process.MOST_BYTES >> 20} MiB",
            "unreadable": f"cannot be read: {text}",
            "failed": f"failed: {text}",
        }
        raise CheckpointError(f"the chat template of {self._source.name} {faults[outcome]}")

    def _program(self, has_tools: bool) -> str:
        for name in ("tool_use", "default") if has_tools else ("default",):
            if name not in self._programs:
                self._programs[name] = self._read(name)
            if program := self._programs[name]:
                return program
        if _FILES["default"] in self._source.unasked:
            raise PromptError(
                f"{_FILES['default']} of {self._source.name} was never downloaded, if it has one, and the hub cannot "
                f"be asked ({self._source.hub_fault}); run one chat while online, or give a plain prompt"
            )
        raise PromptError(
            f"{self._source.name} has no chat template; give a plain prompt, or use an instruction-tuned checkpoint"
        )

    def _read(self, name: str) -> str | None:
        """Its file, or else what tokenizer_config.json holds: a template, or a list of named ones."""
        inline = (self._source.json("tokenizer_config.json") or {}).get("chat_template")
        try:
            if (path := self._source.file(_FILES[name])) is not None:
                return path.read_text(encoding="utf-8-sig")
            if name != "default" and self._source.file(_FILES["default"]) is not None:
                return None
        except ModelNotFoundError:
            if inline is None:  # offline, a cache cannot always say that a file does not exist
                raise
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{_FILES[name]} of {self._source.name} cannot be read: {error}") from error
        if isinstance(inline, list):
            inline = {str(one.get("name")): one.get("template") for one in inline if isinstance(one, dict)}
        program = (inline if isinstance(inline, dict) else {"default": inline}).get(name)
        return program if isinstance(program, str) else None

    def _check_control_tokens(self, program: str, given: object, sanitizes: bool | None) -> None:
        """A tokenizer may ask that control tokens in a message be spelt out as text, which is not implemented."""
        if (tokenizer := self._tokenizer) is None:
            return
        if not (tokenizer.config.get("sanitize_control_tokens") if sanitizes is None else sanitizes):
            return
        listed, text = tokenizer.config.get("chat_control_tokens"), json.dumps(given, ensure_ascii=False)
        known = program if listed is None else listed
        for token in tokenizer.added_tokens_decoder.values():
            controls = token.special or (token.content.strip() and token.content in known)
            if controls and json.dumps(token.content, ensure_ascii=False)[1:-1] in text:
                raise PromptError(
                    f"a message holds the control token {token.content!r}, and sanitize_control_tokens is not "
                    "implemented; take it out, or set the template argument sanitize_control_tokens to false"
                )


def _checked(index: int, message: object) -> dict[str, Any]:
    """As transformers hands it to a template: plain data, no null fields, and reasoning under both its names."""
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise PromptError(f"message {index} must be a dict with text under 'role' and 'content', got {message!r:.200}")
    turn = {key: value for key, value in message.items() if value is not None}
    if reasons := [turn[key] for key in ("reasoning_content", "thinking", "reasoning") if key in turn]:
        turn = {"thinking": reasons[0], **turn, "reasoning_content": reasons[0]}
    try:
        return dict(json.loads(json.dumps(turn, default=_as_data)))
    except (TypeError, ValueError, RecursionError) as error:
        raise PromptError(f"message {index} must be plain data: {error}") from None


def _as_data(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "model_dump"):  # NumPy's and pydantic's
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


def _plain(arguments: object) -> dict[str, Any]:
    if arguments is None:
        return {}
    if not isinstance(arguments, Mapping) or not all(isinstance(k, str) and k.isidentifier() for k in arguments):
        raise ConfigError(f"template_args must be a dict from names to values, got {arguments!r:.200}")
    if "messages" in arguments:
        raise ConfigError("template_args cannot hold messages; give them as the prompt")
    try:
        names = dict(json.loads(json.dumps(dict(arguments))))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"template_args must hold only what JSON can: {error}") from None
    switches(**{name: names.get(name) for name in _SWITCHES})
    return {name: value for name, value in names.items() if value is not None or name not in _SWITCHES}
