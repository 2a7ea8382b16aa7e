"""Text to token ids, and ids back to the characters that they stand for."""

import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple, Self

from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError, PromptError
from headwise_models._text.tokenizer_settings import TokenizerSettings

# What clean_up_tokenization_spaces closes up.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokens(NamedTuple):
    """Ids, and the text of each. A character that spans tokens goes to the first, and the others are empty.

    Attributes:
        types: each token's segment, where the model tells segments apart.
        is_chat: whether a chat template wrote them.
        is_template: true for each token that the user did not write. By default there is none.
        segments: for two texts, which one each token belongs to. By default `types` tell.
        offsets: see `spans`. Only texts that are not the user's own characters, end to end, need them.
        unpooled: how many of the first tokens an embedder leaves out of its pooling.
    """

    ids: list[int]
    texts: list[str]
    types: list[int] | None = None
    is_chat: bool = False
    is_template: list[bool] | None = None
    segments: list[int] | None = None
    offsets: list[tuple[int, int]] | None = None
    unpooled: int = 0

    def only(self, kept: Collection[Any]) -> "Tokens":
        """The tokens at which `kept` is true."""
        return Tokens._make(list(compress(each, kept)) if isinstance(each, list) else each for each in self)

    def first(self, count: int) -> "Tokens":
        return Tokens._make(each[:count] if isinstance(each, list) else each for each in self)

    def followed_by(self, answer: "Tokens") -> "Tokens":
        """An answer's characters are counted on from the prompt's, and it has the type of the prompt's last token."""
        spans, flags = self.spans(), [part.is_template or [False] * len(part.ids) for part in (self, answer)]
        spans = spans + [(spans[-1][1] + start, spans[-1][1] + end) for start, end in answer.spans()]
        ids, types = self.ids + answer.ids, self.types and self.types + self.types[-1:] * len(answer.ids)
        return Tokens(ids, self.texts + answer.texts, types, is_template=flags[0] + flags[1], offsets=spans)

    def spans(self) -> list[tuple[int, int]]:
        """Each token's characters in the text that it came from. A template's token has none: it starts at its end."""
        if self.offsets is not None:
            return self.offsets
        spans, done = [], dict[int, int]()
        for index, text in enumerate(self.texts):
            start = done.get(segment := self.segments[index] if self.segments else 0, 0)
            done[segment] = start + (0 if self.is_template and self.is_template[index] else len(text))
            spans.append((start, done[segment]))
        return spans


class Tokenizer:
    """A checkpoint's own tokenizer, which never pads or truncates."""

    def __init__(self, inner: Any) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._settings: dict[str, Any] = {}
        self._roles: dict[str, str] = {}  # such as "eos_token", and its text
        self._closes_spaces = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._split_special_tokens()  # a copy of the inner tokenizer forgets it

    @classmethod
    def _from(cls, source: Source, bare: Callable[[Source, TokenizerSettings], Any]) -> Self | None:
        """`bare` makes the inner tokenizer of a checkpoint that has no tokenizer.json, or gives None."""
        settings = TokenizerSettings(source)
        if (words := settings.values.get("word_tokenizer_type")) not in (None, "basic"):
            warnings.warn(
                f"{settings.kind}'s word_tokenizer_type={words!r} is not implemented, so prompts must be token ids",
                stacklevel=2,
            )
            return None
        if (inner := _from_file(source, settings) or bare(source, settings)) is None:
            return None
        tokenizer, values = cls(inner), settings.values
        tokenizer._settings = {key: value for key, value in values.items() if key != "chat_template"}
        tokenizer._roles = {role: token["content"] for role, token in settings.named_tokens(inner).items()}
        tokenizer._split_special_tokens()
        insists = values.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
        is_bpe = type(inner.model).__name__ == "BPE"
        tokenizer._closes_spaces = bool(values.get("clean_up_tokenization_spaces") and (insists or not is_bpe))
        # transformers 4 obeys these two keys, and transformers 5 obeys tokenizer.json.
        around = tokenizer.encode("")
        for end, place in (("bos", "start"), ("eos", "end")):
            token = tokenizer._id_of(f"{end}_token")
            if values.get(f"add_{end}_token") and not (around if token is None else token in around):
                warnings.warn(
                    f"tokenizer_config.json has add_{end}_token, but tokenizer.json, which is followed, adds no such "
                    f"token; if the model needs it, type it at the {place} of a prompt that is not a chat",
                    stacklevel=2,
                )
        return tokenizer

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids of `text`. `special_tokens` adds those that the model expects around a prompt."""
        return self._tokens(text, special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tidied(self._spelt(ids))

    def _spelt(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def _tidied(self, text: str) -> str:
        for spaced in _SPACED if self._closes_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def _id_of(self, role: str) -> int | None:
        return self._inner.token_to_id(self._roles[role]) if role in self._roles else None

    def _split_special_tokens(self) -> None:
        if self._settings.get("split_special_tokens"):
            self._inner.encode_special_tokens = True

    def _tokens(self, text: str, special_tokens: bool = True) -> Tokens:
        """The texts are cut from `text` itself by the tokens' offsets, so they are the user's own characters."""
        return self._cut(self._encoded([text], special_tokens), [text])

    def _pair(self, first: str, second: str) -> Tokens:
        """What comes before the second text's first token goes with the first text."""
        encoding = self._encoded([first, second], True)
        if empty := {0, 1} - set(encoding.sequence_ids):
            raise PromptError(f"{('the prompt', 'pair')[min(empty)]} is empty: it has no tokens")
        start = encoding.sequence_ids.index(1)
        segments = [0] * start + [1] * (len(encoding.ids) - start)
        return self._cut(encoding, [first, second])._replace(types=encoding.type_ids, segments=segments)

    def _encoded(self, texts: Sequence[str], special_tokens: bool) -> Any:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the text is not valid Unicode at character {error.start}") from None
        return self._inner.encode(*texts, add_special_tokens=special_tokens)

    def _cut(self, encoding: Any, given: Sequence[str]) -> Tokens:
        ids, texts, done, last = encoding.ids, [], [0] * len(given), {}
        for token, (_, end), sequence in zip(ids, encoding.offsets, encoding.sequence_ids, strict=True):
            if sequence is None:  # added around the text
                texts.append(self._spelt([token]))
            else:
                last[sequence] = len(texts)
                texts.append(given[sequence][done[sequence] : end])
                done[sequence] = max(done[sequence], end)
        for sequence, index in last.items():
            texts[index] += given[sequence][done[sequence] :]
        return Tokens(ids, texts, is_template=[sequence is None for sequence in encoding.sequence_ids])

    def _texts(self, ids: Sequence[int], after: Sequence[int] = ()) -> list[str]:
        """The texts of ids that did not come from a text."""
        stream, texts, first = TextStream(self, after), [""] * len(ids), 0
        for index, token in enumerate(ids):
            if text := stream.add(token) + (stream.flush() if index == len(ids) - 1 else ""):
                texts[first], first = text, index + 1
        return texts


def _from_file(source: Source, settings: TokenizerSettings) -> Any:
    if (path := source.file(settings.file_name)) is None:
        return None
    import tokenizers

    try:
        inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} is truncated or is not a tokenizer: {error}") from error
    try:
        settings.amend(inner)
        settings.add_tokens(inner)
    except Exception as error:
        raise CheckpointError(
            f"an option or an added token in tokenizer_config.json, special_tokens_map.json or added_tokens.json is "
            f"malformed ({type(error).__name__}: {error})"
        ) from error
    return inner


class TextStream:
    """Decodes a token at a time, holding back the bytes of a character until it is whole."""

    _CONTEXT = 4  # a token's leading space can depend on what it follows

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        self._decode, self._held = tokenizer._spelt, list[int]()
        # With byte fallback, half a character would spoil every byte that follows it.
        tails = [list(after[start:]) for start in range(-self._CONTEXT, 0)]
        self._shown = next((tail for tail in tails if "\ufffd" not in self._decode(tail)), tails[0])

    def add(self, token: int) -> str:
        self._held.append(token)
        unfinished = len(self._held) < 16 and self._decode(self._held).endswith("\ufffd")
        return "" if unfinished else self.flush()

    def held(self) -> str:
        before, both = self._decode(self._shown), self._decode(self._shown + self._held)
        return both[len(before) :] if both.startswith(before) else self._decode(self._held)

    def flush(self) -> str:
        text = self.held()
        self._shown, self._held = self._held or self._shown, []
        return text
