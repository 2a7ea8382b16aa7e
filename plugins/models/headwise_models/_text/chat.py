"""A checkpoint's own chat template: from messages to the text of a prompt."""

import json
import marshal
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, is_dataclass
from typing import Any, Self, TypeAlias

from headwise import ConfigError
from headwise._internal.checks import check_bools
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError, PromptError
from headwise_models._text import template_process
from headwise_models._text.chat_offsets import with_offsets
from headwise_models._text.tokenizer import Tokenizer, Tokens

Messages: TypeAlias = Sequence[Mapping[str, Any]]
TemplateArgs: TypeAlias = Mapping[str, Any] | None
_Turns: TypeAlias = list[dict[str, Any]]

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_SWITCHES = ("add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
_MARK = "THE_REPLY_GOES_ON_HERE "  # its space is lost if the template trims a message
_OWN_CHARACTERS, _GROWTH = 1 << 20, 8  # a template may write so many, and so many times what it is given
_MOST_CHARACTERS = 1 << 25  # of a conversation: more would not fit in the template's memory


class ChatTemplate:
    """Args:
    model: its name, for messages.
    templates: as a tokenizer of transformers holds them: one, or a dict or a list of named ones, or None.
    """

    def __init__(self, model: str, templates: Any, tokenizer: Tokenizer | None) -> None:
        if isinstance(templates, list):
            templates = {str(one.get("name")): one.get("template") for one in templates if isinstance(one, dict)}
        named = templates if isinstance(templates, dict) else {"default": templates}
        self._model, self._tokenizer = model, tokenizer
        self._templates = {name: str(text) for name, text in named.items() if text and isinstance(text, str)}

    @classmethod
    def from_source(cls, source: Source, tokenizer: Tokenizer | None) -> Self:
        """From their own files, or else from tokenizer_config.json."""
        try:
            files = {name: path.read_text("utf-8-sig") for name, file in _FILES.items() if (path := source.file(file))}
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"the chat template of {source.name} cannot be read: {error}") from error
        return cls(source.name, files or (source.json("tokenizer_config.json") or {}).get("chat_template"), tokenizer)

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def render(self, messages: Messages, arguments: TemplateArgs = None) -> str:
        """The text up to the assistant's reply. If the last message is the assistant's, the reply starts with it."""
        return self._rendered(messages, arguments)[1]

    def with_offsets(self, tokens: Tokens, messages: Messages, arguments: TemplateArgs = None) -> Tokens:
        """The tokens of what `render` gave, with `is_template`, and `offsets` that count through the messages' text."""
        turns = [_checked(index, message) for index, message in enumerate(messages)]
        if any(isinstance(turn.get("content"), list) for turn in turns):
            turns = self._rendered(turns, arguments)[0]
        contents = _contents(turns)

        def render(others: list[str]) -> str:
            for (holder, key), text in zip(_text_fields(turns), others, strict=True):
                holder[key] = text
            with suppress(PromptError, CheckpointError):  # a template may insist on certain messages
                return self._render(turns, arguments)
            return ""

        return with_offsets(tokens._replace(is_chat=True), contents, render)

    def _rendered(self, messages: Messages, arguments: TemplateArgs) -> tuple[_Turns, str]:
        """A template that was written for texts fails on a list of parts, or drops it. It is given them joined."""
        turns = [_checked(index, message) for index, message in enumerate(messages)]
        if (size := sum(map(len, _contents(turns)))) > _MOST_CHARACTERS:
            raise PromptError(
                f"the messages have {size} characters, more than any context, and than the {_MOST_CHARACTERS} that a "
                "chat template is given; shorten them"
            )
        plain = [turn | {"content": "".join(_contents([turn]))} if "content" in turn else turn for turn in turns]
        if plain == turns:
            return turns, self._render(turns, arguments)
        try:
            text = self._render(turns, arguments)
        except (PromptError, CheckpointError):
            return plain, self._render(plain, arguments)
        if dropped := [core for part in _contents(turns) if (core := part.strip()) not in text]:
            with suppress(PromptError, CheckpointError):
                if any(map((joined := self._render(plain, arguments)).__contains__, dropped)):
                    return plain, joined
        return turns, text

    def _render(self, turns: _Turns, arguments: TemplateArgs) -> str:
        names = _plain(arguments)
        program = self._template(names.get("tools") is not None)
        given = [name for name, value in names.items() if name not in _SWITCHES and value not in (None, [])]
        if unread := [name for name in given if not re.search(rf"\b{name}\b", program)]:
            raise ConfigError(
                f"the chat template of {self._model} does not read {', '.join(unread)}; check the spelling, or take "
                "it out of template_args"
            )
        last, opens = deepcopy(turns[-1]), names.get("add_generation_prompt")
        fields = list(_text_fields([last]))
        is_unfinished = last["role"] == "assistant" and not last.get("tool_calls")
        goes_on = names.pop("continue_final_message", is_unfinished and not opens)
        if goes_on and opens:
            raise ConfigError("template_args has both continue_final_message and add_generation_prompt; give one")
        if goes_on and not fields:
            raise PromptError("the last message has no text, so a reply cannot go on from it")
        self._check_control_tokens(program, [turns, names], names.pop("sanitize_control_tokens", None))
        special = {} if self._tokenizer is None else self._tokenizer.special_tokens_map
        names = {**special, "tools": None, "documents": None, "add_generation_prompt": not goes_on, **names}
        if not goes_on:
            return self._run(program, {**names, "messages": turns})
        holder, key = fields[-1]
        opening, holder[key] = holder[key], holder[key] + _MARK
        before, mark, after = self._run(program, {**names, "messages": [*turns[:-1], last]}).rpartition(_MARK.strip())
        if not mark or opening.strip() not in before:
            raise PromptError("the chat template drops or rewrites the last message, so a reply cannot go on from it")
        return before if after.startswith(" ") else before.rstrip()

    def _run(self, program: str, names: Mapping[str, Any]) -> str:
        most = _OWN_CHARACTERS + _GROWTH * len(marshal.dumps(dict(names), 2))  # this version counts repeats
        outcome, text = template_process.run_template(program, names, most)
        if outcome == "text" and len(text) <= most:
            return text
        if outcome == "refused":
            raise PromptError(f"the chat template refuses these messages: {text}")
        if outcome == "failed" and not all("content" in turn for turn in names["messages"]):
            raise PromptError(f"the chat template of {self._model} needs content in every message: {text}")
        faults = {
            "text": f"was stopped at its limit of {most:,} characters",
            "time": f"was stopped at its time limit of {template_process.MOST_SECONDS:g} seconds",
            "memory": f"was stopped at its memory limit of {template_process.MOST_BYTES >> 20} MiB",
            "unreadable": f"cannot be read: {text}",
            "failed": f"failed: {text}",
        }
        raise CheckpointError(f"the chat template of {self._model} {faults[outcome]}")

    def _template(self, has_tools: bool) -> str:
        for name in ("tool_use", "default") if has_tools else ("default",):
            if name in self._templates:
                return self._templates[name]
        raise PromptError(
            f"{self._model} has no chat template; give a plain prompt, or use an instruction-tuned checkpoint"
        )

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
    if not isinstance(message, Mapping) and (is_dataclass(message) or hasattr(message, "model_dump")):
        message = _as_data(message)
    turn = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    content = turn.get("content", [] if turn.get("tool_calls") else None)
    if not isinstance(turn.get("role"), str) or not isinstance(content, str | list | tuple):
        raise PromptError(f"message {index} must be a dict with text under 'role' and 'content', got {message!r:.200}")
    if reasons := [turn[key] for key in ("reasoning_content", "thinking", "reasoning") if key in turn]:
        turn = {"thinking": reasons[0], **turn, "reasoning_content": reasons[0]}
    try:
        turn = {
            str(key): value if type(value) is str else json.loads(json.dumps(value, default=_as_data))
            for key, value in turn.items()
        }
    except (TypeError, ValueError, RecursionError) as error:
        raise PromptError(f"message {index} must be plain data: {error}") from None
    for part in turn["content"] if isinstance(turn.get("content"), list) else ():
        if not isinstance(part, dict) or part.get("type", "text") != "text" or not isinstance(part.get("text"), str):
            raise PromptError(
                f"message {index} must have only parts like {{'type': 'text', 'text': ...}}, got {part!r:.200}"
            )
    return turn


def _text_fields(turns: _Turns) -> Iterator[tuple[dict[str, Any], str]]:
    """The dict and the key of each text in the messages' contents."""
    for turn in turns:
        content = turn.get("content", [])
        yield from [(turn, "content")] if isinstance(content, str) else [(part, "text") for part in content]


def _contents(turns: _Turns) -> list[str]:
    return [holder[key] for holder, key in _text_fields(turns)]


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
    check_bools(**{name: names.get(name) for name in _SWITCHES})
    return {name: value for name, value in names.items() if value is not None or name not in _SWITCHES}
