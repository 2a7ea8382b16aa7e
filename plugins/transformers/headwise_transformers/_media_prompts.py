"""Processors for models that write text about an image or a sound: within a prompt, or as an encoder's source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise_models import PromptError
from headwise_models.engine import (
    ChatTemplate,
    ModelInput,
    Seq2SeqProcessor,
    TextProcessor,
    TextSegment,
    Tokens,
    Vocabulary,
    open_image,
    with_offsets,
)
from headwise_transformers._audio import audio_segment
from headwise_transformers._images import as_arrays, image_segment

Messages = Sequence[Mapping[str, Any]]


class ProcessorTemplate(ChatTemplate):
    """The chat template of one of transformers' processors, whose messages are lists of parts."""

    def __init__(self, name: str, processor: Any) -> None:
        super().__init__(name, processor.chat_template, None)
        self._processor = processor

    def render(self, messages: Messages, arguments: Mapping[str, Any] | None = None) -> str:
        from jinja2 import TemplateError

        if not self.exists:
            return super().render(messages, arguments)  # which says that there is none
        goes_on = messages[-1].get("role") == "assistant" and not (arguments or {}).get("add_generation_prompt")
        options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on, **(arguments or {})}
        try:
            return str(self._processor.apply_chat_template(_in_parts(messages)[0], tokenize=False, **options))
        except (TemplateError, ValueError) as error:
            raise PromptError(f"the chat template refuses these messages: {error}") from None

    def with_offsets(self, tokens: Tokens, messages: Messages, arguments: Mapping[str, Any] | None = None) -> Tokens:
        return with_offsets(
            tokens, _texts(messages), lambda others: self.render(_with_texts(messages, others), arguments)
        )


class VisionLanguageProcessor(TextProcessor):
    """With `image`, a text goes through the chat template if there is one, unless it has the image token itself."""

    def __init__(
        self, vocabulary: Vocabulary, name: str, processor: Any, patch: int, example_ids: Sequence[int]
    ) -> None:
        super().__init__(vocabulary, ProcessorTemplate(name, processor), example_ids=example_ids)
        self.arguments, self._processor, self._patch = (*self.arguments, "image"), processor, patch
        self._placeholder = str(getattr(processor, "boi_token", None) or getattr(processor, "image_token", ""))

    def __call__(self, prompt: Any, *, image: Any = None, **arguments: Any) -> ModelInput:
        given = [] if image is None else list(image) if isinstance(image, list | tuple) else [image]
        template_args, template = arguments.get("template_args"), self.chat_template
        is_conversation = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        if not given and not (is_conversation and _in_parts(prompt)[1]):
            return super().__call__(prompt, **arguments)
        if not is_conversation and not isinstance(prompt := prompt or "", str):
            raise PromptError("an image goes with a text or with messages, not with token ids")
        assert template is not None
        is_typed = not is_conversation and bool(self._placeholder) and self._placeholder in prompt
        if is_conversation or arguments.get("chat") or template_args or (template.exists and not is_typed):
            messages, images = _with_images(prompt if is_conversation else [{"role": "user", "content": prompt}], given)
            contents = _texts(messages)

            def render(texts: Sequence[str]) -> str:
                return template.render(_with_texts(messages, texts), template_args)

            return replace(self._processed(contents, render, images), messages=messages, template_args=template_args)
        if is_typed:
            return self._processed(prompt.split(self._placeholder), self._placeholder.join, given)
        return self._processed([prompt], lambda texts: self._placeholder * len(given) + texts[0], given)

    def _processed(
        self, contents: Sequence[str], render: Callable[[Sequence[str]], str], given: Sequence[Any]
    ) -> ModelInput:
        vocabulary, images, text = self.vocabulary, [*map(open_image, given)], render(contents)
        tokenizer = vocabulary.tokenizer_for("the prompt")
        if tokenizer.exceeds(text, vocabulary.context_length):
            raise vocabulary.too_long("the prompt", f"{len(text)} characters")

        def process(text: str, images: Sequence[Any]) -> dict[str, Any]:
            has_start = text.startswith(tokenizer.special_tokens_map.get("bos_token") or "\0")  # the template wrote it
            try:
                return as_arrays(
                    self._processor(
                        text=[text], images=[list(images)], return_tensors="pt", add_special_tokens=not has_start
                    )
                )
            except ValueError as error:
                raise PromptError(f"the processor refuses this prompt with its images: {error}") from None

        def pixels_with(index: int, other: Any) -> Any:
            return process(text, [*images[:index], other, *images[index + 1 :]])["pixel_values"]

        features = process(text, images)
        ids = vocabulary.check_ids("the prompt with its images", features.pop("input_ids")[0], "L").tolist()
        features = {name: value for name, value in features.items() if name not in ("attention_mask", "labels")}
        tokens = Tokens(ids, vocabulary.texts(ids))
        tokens = with_offsets(
            tokens,
            contents,
            lambda others: "".join(vocabulary.texts(process(render(others), images)["input_ids"][0].tolist())),
        )
        media = [image_segment(image, self._patch, partial(pixels_with, index)) for index, image in enumerate(images)]
        return ModelInput(_interleaved(tokens, tokenizer.encode(text, add_special_tokens=False), media), features)


def _interleaved(tokens: Tokens, unexpanded: Sequence[int], media: Sequence[Any]) -> tuple[Any, ...]:
    """An image stands from the first to the last of its placeholders: the id that the processor repeats most."""
    ids, is_template = np.array(tokens.ids), np.array(tokens.is_template)
    added = np.bincount(ids) - np.bincount(unexpanded, minlength=ids.max() + 1)[: ids.max() + 1]
    is_placeholder = (ids == added.argmax()) & is_template & (added.max() > 0)
    inside = np.zeros(len(ids), bool)
    for _, run in groupby(
        range(len(ids)), is_template.__getitem__
    ):  # between tiles lie tokens that name rows and columns
        if places := [index for index in run if is_placeholder[index]]:
            inside[places[0] : places[-1] + 1] = True
    segments, waiting = list[Any](), list(media)
    for is_image, run in groupby(range(len(ids)), inside.__getitem__):
        own = tokens.only(np.isin(np.arange(len(ids)), list(run)))
        if is_image and waiting:
            segments.append(
                replace(waiting.pop(0), tokens=own._replace(texts=[own.texts[0], *[""] * (len(own.ids) - 1)]))
            )
        else:
            segments.append(TextSegment(own))
    return (*segments, *waiting)  # images side by side share one run of placeholders


def _in_parts(messages: Messages) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages with lists as contents, whose image parts are bare; and for each such part its image, or None."""
    found, images = [], []
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, str | list | tuple) or not isinstance(message.get("role"), str):
            raise PromptError(f"message {index} must be a dict with a 'role' and a 'content', got {message!r:.200}")
        parts = []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "image" and "url" not in part:
                images.append(part.get("image", part.get("path")))
            elif kind != "text" or not isinstance(part.get("text"), str):
                raise PromptError(
                    f"message {index} must have parts of text, or of an image that is here; got {part!r:.200}"
                )
            parts.append({"type": "image"} if kind == "image" else dict(part))
        found.append({**message, "content": parts})
    return found, images


def _with_images(messages: Messages, given: Sequence[Any]) -> tuple[list[dict[str, Any]], list[Any]]:
    """The `given` images fill the bare image parts. With no such part, they open the last message of the user's."""
    found, images = _in_parts(messages)
    if not images:
        last = next((message for message in found[::-1] if message["role"] == "user"), found[-1])
        last["content"] = [{"type": "image"} for _ in given] + last["content"]
        return found, list(given)
    if (bare := sum(each is None for each in images)) != len(given):
        raise PromptError(
            f"the messages have {bare} image parts with no image of their own, and image has {len(given)}"
        )
    remaining = iter(given)
    return found, [next(remaining) if each is None else each for each in images]


def _texts(messages: Messages) -> list[str]:
    return [part["text"] for message in _in_parts(messages)[0] for part in message["content"] if part["type"] == "text"]


def _with_texts(messages: Messages, texts: Sequence[str]) -> list[dict[str, Any]]:
    found, remaining = _in_parts(messages)[0], iter(texts)
    for part in (part for message in found for part in message["content"] if part["type"] == "text"):
        part["text"] = next(remaining)
    return found


class MediaSourceProcessor(Seq2SeqProcessor):
    """For an encoder-decoder whose source is a sound or an image, which may be given as the prompt too.

    Args:
        extractor: transformers' feature extractor or image processor.
        start_of: from the features and a language to the tokens with which the decoder starts.
    """

    def __init__(
        self, vocabulary: Vocabulary, extractor: Any, patch: int, start: int, start_of: Callable[..., list[int]]
    ) -> None:
        super().__init__(vocabulary, None, [start])
        self._extractor, self._patch, self._start_of = extractor, patch, start_of
        self._kind = "audio" if hasattr(extractor, "sampling_rate") else "image"
        self.arguments = ("audio", "language") if self._kind == "audio" else ("image",)

    def __call__(self, prompt: Any, *, language: str | None = None, **arguments: Any) -> ModelInput:
        if (prompt is None) == ((given := arguments.get(self._kind)) is None):
            raise PromptError(f"this model reads no text, so give it {self._kind} alone")
        source = self._source(given if prompt is None else prompt)
        try:
            return self.with_decoder_prompt(source, self._start_of(source, language))
        except ValueError as error:
            raise ConfigError(f"language={language!r} does not go with this model: {error!s:.300}") from None

    def example(self) -> ModelInput:
        rate = getattr(self._extractor, "sampling_rate", 0)
        blank = (np.zeros(rate, np.float32), rate) if rate else np.zeros((64, 64, 3), np.uint8)
        return self.with_decoder_prompt(self._source(blank), self.decoder_prompt)

    def is_one_prompt(self, prompts: Any) -> bool:
        return not isinstance(prompts, list)

    @property
    def silent_ids(self) -> list[int]:
        return []

    def answers(self, name: str, answer: str | Sequence[int], prompt: ModelInput) -> list[Tokens]:
        """A transcript may start with a space, as Whisper's do."""
        spellings = [answer, " " + answer] if isinstance(answer, str) and answer[:1].strip() else [answer]
        return [tokens for each in spellings for tokens in Seq2SeqProcessor.answers(self, name, each, prompt)]

    def _source(self, given: Any) -> ModelInput:
        if self._kind == "audio":
            segment, features = audio_segment(given, self._extractor)
            return ModelInput((segment,), features)

        def process(image: Any) -> dict[str, Any]:
            return as_arrays(self._extractor(images=[image], return_tensors="pt"))

        image = open_image(given)
        return ModelInput(
            (image_segment(image, self._patch, lambda other: process(other)["pixel_values"]),), process(image)
        )
