"""What a processor gives an engine: typed segments for one prompt, and padded arrays for several."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from headwise_models._arrays import Flags, Floats, Integers, left_padded
from headwise_models._text.chat import Messages, TemplateArgs
from headwise_models._text.tokenizer import Tokens


@dataclass(frozen=True, eq=False)
class TextSegment:
    """A run of tokens. With `decoder`, they go to the decoder of an encoder-decoder."""

    tokens: Tokens
    decoder: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class MediaSegment:
    """An image or a sound. Its numbers are among the `features` of the input that it is in.

    Attributes:
        preview: the image, or a spectrogram, as (height, width, 3) bytes.
        to_map: from the relevance of those features, by name, to a map (rows, cols) of the image or (frames,).
        tokens: the placeholders that stand for it within a prompt, if it is in one.
        seconds: how long a sound is.
        box: (left, top, right, bottom), as shares of the image as it was given: the part that the map covers.
    """

    kind: Literal["image", "audio"]
    preview: NDArray[np.uint8]
    to_map: Callable[[Mapping[str, Floats]], Floats]
    tokens: Tokens = field(default_factory=lambda: Tokens([], []))
    seconds: float | None = None
    box: tuple[float, float, float, float] = (0.0, 0.0, 1.0, 1.0)
    decoder: bool = False


@dataclass(frozen=True, eq=False)
class ModelInput:
    """One prompt, as segments in the order in which the model reads them.

    Attributes:
        features: the arrays of its images or sounds, by transformers' names and with their batch axis.
        messages, template_args: the conversation that a chat template wrote it from, if any.
    """

    segments: tuple[TextSegment | MediaSegment, ...]
    features: Mapping[str, Any] = field(default_factory=dict)
    messages: Messages | None = None
    template_args: TemplateArgs = None

    @classmethod
    def of(cls, tokens: Tokens) -> Self:
        return cls((TextSegment(tokens),))

    @cached_property
    def tokens(self) -> Tokens:
        """Those of all its segments. A decoder's count as the second text of a pair does."""
        parts = [(segment.tokens, segment.decoder, len(segment.tokens.ids)) for segment in self.segments]
        has_types = any(tokens.types for tokens, *_ in parts)
        return Tokens(
            [token for tokens, *_ in parts for token in tokens.ids],
            [text for tokens, *_ in parts for text in tokens.texts],
            [kind for tokens, _, count in parts for kind in tokens.types or [0] * count] if has_types else None,
            is_template=[flag for tokens, _, count in parts for flag in tokens.is_template or [False] * count],
            segments=[
                min(s, 1) for t, decoder, count in parts for s in t.segments or t.types or [int(decoder)] * count
            ],
            offsets=[span for tokens, *_ in parts for span in tokens.spans()],
            unpooled=parts[0][0].unpooled,
        )

    @cached_property
    def input_ids(self) -> list[int]:
        return [token for segment in self.segments if not segment.decoder for token in segment.tokens.ids]

    @property
    def decoder_input_ids(self) -> list[int]:
        return self.tokens.ids[len(self.input_ids) :]

    @property
    def media(self) -> list[MediaSegment]:
        return [segment for segment in self.segments if isinstance(segment, MediaSegment)]

    def __len__(self) -> int:
        return len(self.tokens.ids)

    def followed_by(self, tokens: Tokens, *, decoder: bool = False) -> Self:
        """Their characters are counted on from this input's. They go to a decoder if its last segment does."""
        end = self.tokens.spans()[-1][1] if len(self) else 0
        types = self.tokens.types and self.tokens.types[-1:] * len(tokens.ids)
        shifted = tokens._replace(types=types, offsets=[(end + start, end + stop) for start, stop in tokens.spans()])
        return replace(self, segments=(*self.segments, TextSegment(shifted, decoder or self.segments[-1].decoder)))

    def only(self, kept: Flags) -> Self:
        """The tokens at which `kept` is true. They keep their offsets."""
        edges = pairwise(accumulate((len(segment.tokens.ids) for segment in self.segments), initial=0))
        segments = (
            replace(segment, tokens=segment.tokens._replace(offsets=segment.tokens.spans()).only(kept[start:stop]))
            for segment, (start, stop) in zip(self.segments, edges, strict=True)
        )
        return replace(self, segments=tuple(segments))

    def first(self, count: int) -> Self:
        return self.only(np.arange(len(self)) < count)


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """The arrays of one call of an engine, on the host, by transformers' names. Masks are true for real tokens.

    Attributes:
        pooling_mask: the tokens that an embedder pools, if it leaves some out.
    """

    size: int
    input_ids: Integers | None = None
    attention_mask: Flags | None = None
    token_type_ids: Integers | None = None
    decoder_input_ids: Integers | None = None
    decoder_attention_mask: Flags | None = None
    pooling_mask: Flags | None = None
    features: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Sequence[ModelInput]) -> Self:
        """Padded on the left. The inputs' features must have the same shapes."""
        arrays, first = dict[str, Any](), inputs[0]
        if first.input_ids:
            arrays["input_ids"], arrays["attention_mask"] = left_padded([each.input_ids for each in inputs])
        if first.decoder_input_ids:
            padded = left_padded([each.decoder_input_ids for each in inputs])
            arrays["decoder_input_ids"], arrays["decoder_attention_mask"] = padded
        if any(each.tokens.types for each in inputs):
            arrays["token_type_ids"] = left_padded([each.tokens.types or [0] * len(each) for each in inputs])[0]
        if any(each.tokens.unpooled for each in inputs):
            arrays["pooling_mask"] = arrays["attention_mask"].cumsum(axis=1) > [[x.tokens.unpooled] for x in inputs]
        joined = {name: np.concatenate([x.features[name] for x in inputs]) for name in first.features if inputs[1:]}
        return cls(size=len(inputs), features=joined or first.features, **arrays)

    @property
    def masks(self) -> list[Flags | None]:
        """By the `source` of a stage. An encoder of images or sounds has none."""
        return [self.attention_mask, *([] if self.decoder_input_ids is None else [self.decoder_attention_mask])]

    def row(self, index: int) -> Self:
        """One row of a batch of tokens, without its pads."""
        names = (("input_ids", "attention_mask", "token_type_ids"), ("decoder_input_ids", "decoder_attention_mask"))
        cut: dict[str, Any] = {
            name: array[index, mask[index]][None]
            for mask, own in zip(self.masks, names, strict=False)
            for name in own
            if mask is not None and (array := getattr(self, name)) is not None
        }
        return replace(self, size=1, **cut)


def masks_of(inputs: Sequence[ModelInput]) -> list[Flags | None]:
    """Those that a batch of all the inputs would have."""
    return Batch.of([replace(each, features={}) for each in inputs]).masks
