"""Text to token ids, and ids back to the characters that they stand for."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

from headwise_models._errors import CheckpointError, PromptError
from headwise_models._source import Source


class Tokens(NamedTuple):
    """Ids, and the text of each. A character that spans tokens goes to the first, and the others are empty."""

    ids: list[int]
    texts: list[str]


class Tokenizer:
    """A checkpoint's own tokenizer, which never pads or truncates."""

    def __init__(self, inner: Any) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner

    @classmethod
    def _from(cls, source: Source) -> Self | None:
        if (path := source.file("tokenizer.json")) is None:
            return None
        import tokenizers

        try:
            tokenizer = cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        except Exception as error:  # tokenizers raises nothing narrower
            raise CheckpointError(f"{path} is truncated or is not a tokenizer: {error}") from error
        # transformers 4 obeys add_bos_token, and transformers 5 obeys tokenizer.json.
        if (source.json("tokenizer_config.json") or {}).get("add_bos_token") and not tokenizer.encode(""):
            warnings.warn(
                "tokenizer_config.json has add_bos_token, but tokenizer.json, which is followed, adds no such token; "
                "if the model needs it, type it at the start of a prompt that is not a chat",
                stacklevel=2,
            )
        return tokenizer

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids of `text`. `special_tokens` adds those that the model expects around a prompt."""
        return self._tokens(text, special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def _tokens(self, text: str, special_tokens: bool = True) -> Tokens:
        """The texts are cut from `text` itself by the tokens' offsets, so they are the user's own characters."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the text is not valid Unicode at character {error.start}") from None
        encoding = self._inner.encode(text, add_special_tokens=special_tokens)
        ids, texts, done, last = encoding.ids, [], 0, None
        for token, (_, end), sequence in zip(ids, encoding.offsets, encoding.sequence_ids, strict=True):
            if sequence is None:  # added around the text
                texts.append(self.decode([token]))
            else:
                last = len(texts)
                texts.append(text[done:end])
                done = max(done, end)
        if last is not None:
            texts[last] += text[done:]
        return Tokens(ids, texts)

    def _texts(self, ids: Sequence[int], after: Sequence[int] = ()) -> list[str]:
        """The texts of ids that did not come from a text."""
        stream, texts, first = TextStream(self, after), [""] * len(ids), 0
        for index, token in enumerate(ids):
            if text := stream.add(token) + (stream.flush() if index == len(ids) - 1 else ""):
                texts[first], first = text, index + 1
        return texts


def declared_kind(
    source: Source, settings: Mapping[str, Any], default: str | None, implemented: Collection[str]
) -> str | None:
    """The class of tokenizer that a bare vocabulary is meant for, or None, with a warning, if it is not implemented."""
    named = settings.get("tokenizer_class") or (source.json("config.json") or {}).get("tokenizer_class") or default
    if (kind := str(named).removesuffix("Fast")) in implemented:
        return kind
    warnings.warn(f"the tokenizer {named!r} is not implemented, so prompts must be token ids", stacklevel=2)
    return None


def added_tokens(source: Source, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each with its "id" and "content", in the order of the ids. Older checkpoints have a file for them."""
    if "added_tokens_decoder" in settings:
        tokens = [{**token, "id": int(index)} for index, token in settings["added_tokens_decoder"].items()]
    else:
        tokens = [{"content": text, "id": index} for text, index in (source.json("added_tokens.json") or {}).items()]
    return sorted(tokens, key=lambda token: token["id"])


class TextStream:
    """Decodes a token at a time, holding back the bytes of a character until it is whole."""

    _CONTEXT = 4  # a token's leading space can depend on what it follows

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        self._decode, self._held = tokenizer.decode, list[int]()
        # With byte fallback, half a character would spoil every byte that follows it.
        tails = [list(after[start:]) for start in range(-self._CONTEXT, 0)]
        self._shown = next((tail for tail in tails if "\ufffd" not in self._decode(tail)), tails[0])

    def add(self, token: int) -> str:
        self._held.append(token)
        unfinished = len(self._held) < 16 and self._decode(self._held).endswith("\ufffd")
        return "" if unfinished else self.flush()

    def flush(self) -> str:
        before, both = self._decode(self._shown), self._decode(self._shown + self._held)
        text = both[len(before) :] if both.startswith(before) else self._decode(self._held)
        self._shown, self._held = self._held or self._shown, []
        return text
